"""The loss, with logits only at the positions that have a target."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from trainer import Loss
from trainer.recipes.finetune.batches import TokenBatch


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
    hook = model.head_inputs
    packing = {} if positions is None else {"position_ids": positions}
    hook.places = places
    try:
        # With a KV cache or an attention mask, transformers would not look for packed examples.
        logits = model(input_ids=ids, use_cache=False, return_dict=True, **packing).logits.flatten(0, 1)
        # A few models multiply by the output layer's weight without calling the layer.
        return logits if hook.places is None else logits.index_select(0, places)
    finally:
        hook.places = None


def loss(model: nn.Module, batch: TokenBatch) -> Loss:
    logits = logits_at(model, batch.ids, batch.positions, batch.places)
    cells = batch.ids.numel()
    return Loss(
        F.cross_entropy(logits.float(), batch.targets, reduction="sum"),
        len(batch.targets),
        metrics={"padding": (cells - batch.tokens, cells), "cut_short": (batch.cut_short, batch.examples)},
        tallies={"tokens": batch.tokens},
    )
