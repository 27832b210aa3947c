"""The loss, with logits only at the positions that have a target."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from trainer import Loss
from trainer.recipes.finetune.batches import RoutedBatch, TokenBatch


class HeadInputs:
    """A hook that gives the output layer only some positions.

    The model's own `forward` still runs to its end, so whatever it does to the logits is kept, such as
    soft-capping or scaling.
    """

    def __init__(self) -> None:
        self.places: Tensor | None = None

    @classmethod
    def install(cls, model: Any) -> None:
        model.head_inputs = cls()
        if (head := model.get_output_embeddings()) is not None:
            head.register_forward_pre_hook(model.head_inputs)

    def __call__(self, head: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        if self.places is None:
            return None
        hidden, self.places = inputs[0].flatten(0, 1).index_select(0, self.places), None
        return hidden[None], *inputs[1:]


def logits_at(model: Any, ids: Tensor, positions: Tensor | None, places: Tensor) -> Tensor:
    """The logits at `places`, which index the flattened `ids`, with the shape (places, vocabulary)."""
    return _forward(model, ids, positions, places)[0]


def _forward(
    model: Any, ids: Tensor, positions: Tensor | None, places: Tensor, **options: Any
) -> tuple[Tensor, Any]:
    """Also gives the model's whole output."""
    hook = model.head_inputs
    options |= {} if positions is None else {"position_ids": positions}
    hook.places = places
    try:
        # With a KV cache or an attention mask, transformers would not look for packed examples.
        output = model(input_ids=ids, use_cache=False, return_dict=True, **options)
        logits = output.logits.flatten(0, 1)
        # A few models multiply by the output layer's weight without calling the layer.
        return logits if hook.places is None else logits.index_select(0, places), output
    finally:
        hook.places = None


def loss(model: Any, given: TokenBatch | RoutedBatch) -> Loss:
    batch, balancing = given.batch if isinstance(given, RoutedBatch) else given, None
    if isinstance(given, RoutedBatch):
        logits, balancing = _with_balancing(model, given)
    else:
        logits = logits_at(model, batch.ids, batch.positions, batch.places)
    total, count = F.cross_entropy(logits.float(), batch.targets, reduction="sum"), len(batch.targets)
    cells = batch.ids.numel()
    metrics: dict[str, Any] = {
        "padding": (cells - batch.tokens, cells),
        "cut_short": (batch.cut_short, batch.examples),
    }
    if balancing is not None:  # it is a mean, and the trainer divides by the count
        total, metrics["balancing"] = total + balancing * count, balancing.detach() * count
    return Loss(total, count, metrics, tallies={"tokens": batch.tokens})


def _with_balancing(model: Any, given: RoutedBatch) -> tuple[Tensor, Tensor | None]:
    """Some mixtures, such as DeepSeek-V3, have no such loss."""
    batch, hook = given.batch, model.routed_tokens
    hook.cells = given.cells
    try:
        logits, output = _forward(model, batch.ids, batch.positions, batch.places, output_router_logits=True)
    finally:
        hook.cells = None
    balancing = getattr(output, "aux_loss", None)
    return logits, None if balancing is None else hook.coefficient * balancing
