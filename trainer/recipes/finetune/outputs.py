"""What a trained model gives: answers for `stoker predict`, and a folder for `stoker export`."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers.utils.logging import disable_progress_bar

from trainer import StokerError
from trainer.recipes.finetune.cutting import Cutter
from trainer.recipes.finetune.pretrained import open_configs

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def answer(model: Any, learned: Mapping[str, Any], prompts: Iterator[str], new_tokens: int) -> Iterator[str]:
    """Greedy decoding. A prompt is a user's message if the run trained on chats, or else text to continue."""
    cutter, as_chat = Cutter.of(learned), bool(learned["counts"]["chats"])
    tokenizer, stops = cutter.tokenizer, _stop_tokens(model, learned)
    for number, prompt in enumerate(prompts, 1):
        if not prompt.strip():
            yield ""
            continue
        ids = cutter.prompt(prompt, as_chat)
        room = min(new_tokens, cutter.positions - len(ids)) if cutter.positions else new_tokens
        if room < 1:
            raise StokerError(
                f"line {number} has {len(ids)} tokens, and the model has only {cutter.positions} positions"
            )
        inputs = torch.tensor([ids], device=model.device)
        output = model.generate(
            input_ids=inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=room,
            do_sample=False,
            eos_token_id=stops or None,
            pad_token_id=stops[0] if stops else 0,
        )[0].tolist()
        output = output[:-1] if output[-1] in stops else output
        # Decoded together, since whether a token starts with a space can depend on what is before it.
        start, whole = tokenizer.decode(ids), tokenizer.decode(output)
        text = whole[len(start) :] if whole.startswith(start) else tokenizer.decode(output[len(ids) :])
        yield text.strip() if as_chat else text


def export(model: Any, learned: Mapping[str, Any], folder: Path, merge: bool, dtype: str | None) -> None:
    """By default an adapter stays in fp32, as under peft, and a whole model gets the base model's dtype."""
    disable_progress_bar()
    if merge:
        model = model.float().merge_and_unload()  # so that the sum is rounded only once
    if dtype or not isinstance(model, PeftModel):
        _cast(model, _DTYPES[dtype] if dtype else _base_dtype(learned))
    generation, stops = model.generation_config, _stop_tokens(model, learned)
    if isinstance(model, PeftModel):
        model.save_pretrained(str(folder), save_embedding_layers=False)  # "auto" would ask the hub
    else:
        model.generation_config = type(generation)()  # `save_pretrained` refuses some valid configs
        model.save_pretrained(folder)
    if stops:
        generation.eos_token_id = stops if len(stops) > 1 else stops[0]
    generation.to_json_file(folder / "generation_config.json")
    Cutter.of(learned).tokenizer.save_pretrained(folder)


def _base_dtype(learned: Mapping[str, Any]) -> torch.dtype:
    """Release 0e2fe13 did not record the files' dtype, so its runs go by the config."""
    if "dtype" in learned:
        return getattr(torch, learned["dtype"])
    return open_configs(learned["files"])[0].dtype or torch.float32


def _cast(model: Any, dtype: torch.dtype) -> None:
    """As `from_pretrained` does, it spares the buffers and what the architecture wants in fp32."""
    spared = [*(getattr(model, "_keep_in_fp32_modules_strict", None) or ())]
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point() and not any(part in name for part in spared):
            parameter.data = parameter.data.to(dtype)
    for config in model.config, model.config.get_text_config():
        config.dtype = dtype


def _stop_tokens(model: Any, learned: Mapping[str, Any]) -> list[int]:
    """The model's own end tokens, and the tokens that ended the run's training examples."""
    cutter, own = Cutter.of(learned), model.generation_config.eos_token_id
    stops = [*(own if isinstance(own, list) else [own]), cutter.tokenizer.eos_token_id]
    if learned.get("stops_with_template", learned["counts"]["chats"]):
        stops += cutter.encoder.stop_tokens
    return [token for token in dict.fromkeys(stops) if token is not None]
