"""Makes the transformers model, with LoRA if asked, and gives its parameters their initial values."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor, nn
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from trainer import StokerError
from trainer.recipes.finetune.balancing import RoutedTokens
from trainer.recipes.finetune.loss import HeadInputs
from trainer.recipes.finetune.pretrained import open_configs, read_weights


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    dropout: float
    targets: list[str] | None


def make_model(
    learned: Mapping[str, Any], lora: Lora | None, dtype: torch.dtype, activation_checkpointing: bool
) -> nn.Module:
    config, generation = open_configs(learned["files"])
    model = AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False)
    model.generation_config = generation
    model.name_or_path = model.config.name_or_path = learned["source"]  # where peft finds an adapter's base
    if learned.get("balancing"):
        RoutedTokens.install(model)
    if activation_checkpointing:
        if not model.supports_gradient_checkpointing:
            raise StokerError(f"a {config.model_type} model does not support --job.activation_checkpointing")
        # Newer versions of transformers call it `activation_checkpointing_enable`.
        enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
        enable({"use_reentrant": False})
        model.disable_input_require_grads()  # only reentrant checkpointing needs them
    made = _with_lora(model, lora, list(learned.get("token_rows", ()))) if lora else model
    HeadInputs.install(model)  # only now, since peft may have wrapped the output layer
    return made


def _with_lora(model: Any, lora: Lora, token_rows: list[int]) -> PeftModel:
    for target in lora.targets or ():  # peft ignores a misspelled target if another one matches
        named = {one for name, one in model.named_modules() if f".{name}".endswith(f".{target}")}
        if named & {model.get_input_embeddings(), model.get_output_embeddings()}:
            raise StokerError("--job.lora_targets may not name the embedding or the output layer")
        if not named:
            raise StokerError(
                f"--job.lora_targets names {target}, but the model has no such module; give a list such as "
                "'[q_proj, v_proj]', or leave it out for all linear layers"
            )
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha,  # type: ignore[arg-type]  # peft only divides it by the rank
        lora_dropout=lora.dropout,
        target_modules=lora.targets or _linear_layers(model),
        trainable_token_indices=_rows_by_layer(model, token_rows) if token_rows else None,
    )
    try:
        adapted = get_peft_model(model, config)
    except ValueError as error:
        raise StokerError(f"cannot add LoRA to this model: {error}") from None
    for layer in adapted.modules():
        if isinstance(layer, TrainableTokensLayer):
            layer.trainable_tokens_original.clear()  # a copy from the empty weights, only for `unmerge`
    return adapted


def _rows_by_layer(model: Any, rows: list[int]) -> dict[str, list[int]]:
    """peft applies the embedding's rows to a tied output layer by itself."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    layers = [embedding] if head is None or head.weight is embedding.weight else [embedding, head]
    return {name: rows for name, one in model.named_modules() if one in layers}


def _linear_layers(model: Any) -> list[str] | str:
    """The text decoder's linear layers. peft's `all-linear` also takes routers and vision towers."""
    layers = set(model.get_decoder().modules()) - {model.get_output_embeddings()}
    last_parts = {name: name.rpartition(".")[2] for name, _ in model.named_modules()}
    names = [
        name
        for name, one in model.named_modules()
        if one in layers and isinstance(one, nn.Linear | Conv1D) and "Router" not in type(one).__name__
    ]
    short = {last_parts[name] for name in names}
    # Inference servers expect short names. But in a mixture of experts, peft reads them as the fused experts.
    is_dense = not any("experts" in name for name in last_parts)
    if is_dense and names == [name for name, part in last_parts.items() if part in short]:
        return sorted(short)
    return "|".join(dict.fromkeys(re.sub(r"\.\d+(?=\.)", r".\\d+", name) for name in names))


def initial_weights(model: nn.Module, learned: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
    """The pretrained weights, and peft's initial adapters. Each is drawn whole, so ranks do not matter."""
    stored = read_weights(learned["source"])
    first: dict[int, str] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if ".lora_A." in name:
            yield name, nn.init.kaiming_uniform_(torch.empty(tensor.shape), a=math.sqrt(5))
        elif ".lora_B." in name:
            yield name, torch.zeros(tensor.shape)
        elif ".trainable_tokens_delta." in name:  # despite its name, it holds the rows themselves
            matrix, rows = stored[_plain(name.partition(".trainable_")[0] + ".weight")], learned["token_rows"]
            yield name, torch.stack([matrix[row] if row < len(matrix) else _mean(matrix) for row in rows])
        else:
            plain = _plain(name)
            tied = first.setdefault(id(tensor), plain)
            if tied == plain:
                yield name, _grown(stored[plain], tensor.shape)
            elif not torch.equal(stored[plain], stored[tied]):
                raise StokerError(
                    f"the config of {learned['source']} ties {plain} to {tied}, but their values differ; "
                    "set tie_word_embeddings to false in its config.json"
                )


def _plain(name: str) -> str:
    """A weight's name without peft's wrappers."""
    return name.removeprefix("base_model.model.").replace(".base_layer", "").replace(".token_adapter", "")


def _grown(stored: Tensor, shape: torch.Size) -> Tensor:
    """A new token starts as the mean of the old ones, which changes the model's predictions least."""
    if not shape or len(stored) >= shape[0]:
        return stored
    return torch.cat([stored, _mean(stored).expand(shape[0] - len(stored), *shape[1:])])


def _mean(matrix: Tensor) -> Tensor:
    return matrix.mean(0, dtype=torch.float32).to(matrix.dtype)
