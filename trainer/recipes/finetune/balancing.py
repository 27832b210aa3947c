"""The load-balancing loss of a mixture of experts, as the model itself computes it."""

from typing import Any

from torch import Tensor, nn


class RoutedTokens:
    """A hook that drops the padding's router logits, before the model makes its loss of them.

    An attention mask would do the same, but transformers would then no longer keep packed examples apart.
    """

    def __init__(self, coefficient: float) -> None:
        self.coefficient = coefficient
        self.cells: Tensor | None = None
        """The indices of the real tokens among the flattened ids."""

    @classmethod
    def install(cls, model: Any) -> None:
        owners = model, model.config.get_text_config()
        names = "router_aux_loss_coef", "aux_loss_coef"
        found = (getattr(owner, name) for owner in owners for name in names if hasattr(owner, name))
        model.routed_tokens = cls(next(found, 0.0))
        model.base_model.register_forward_hook(model.routed_tokens)

    def __call__(self, decoder: nn.Module, inputs: Any, output: Any) -> None:
        if self.cells is not None and getattr(output, "router_logits", None):
            output.router_logits = tuple(one.index_select(-2, self.cells) for one in output.router_logits)
