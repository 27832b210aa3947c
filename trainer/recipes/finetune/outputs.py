"""What a trained model gives: answers for `stoker predict`, and a folder for `stoker export`."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers.utils.logging import disable_progress_bar

from trainer import StokerError
from trainer.recipes.finetune.encoder import Encoder


def answer(model: Any, learned: Mapping[str, Any], prompts: Iterator[str], new_tokens: int) -> Iterator[str]:
    """Greedy decoding. A prompt is a user's message if the run trained on chats, or else text to continue."""
    encoder, as_chat = Encoder.of(learned), bool(learned["counts"]["chats"])
    tokenizer, stops = encoder.tokenizer, _stop_tokens(model, learned)
    for number, prompt in enumerate(prompts, 1):
        if not prompt.strip():
            yield ""
            continue
        ids = encoder.prompt(prompt, as_chat)
        room = min(new_tokens, encoder.positions - len(ids)) if encoder.positions else new_tokens
        if room < 1:
            raise StokerError(
                f"line {number} has {len(ids)} tokens, and the model has only {encoder.positions} positions"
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


def export(model: Any, learned: Mapping[str, Any], folder: Path, merge: bool) -> None:
    disable_progress_bar()
    if merge:
        model = model.float().merge_and_unload()  # bf16 would round away much of a small update
    generation, stops = model.generation_config, _stop_tokens(model, learned)
    if isinstance(model, PeftModel):
        model.save_pretrained(str(folder), save_embedding_layers=False)  # "auto" would ask the hub
    else:
        model.generation_config = type(generation)()  # `save_pretrained` refuses some valid configs
        model.save_pretrained(folder)
    if stops:
        generation.eos_token_id = stops if len(stops) > 1 else stops[0]
    generation.to_json_file(folder / "generation_config.json")
    Encoder.of(learned).tokenizer.save_pretrained(folder)


def _stop_tokens(model: Any, learned: Mapping[str, Any]) -> list[int]:
    """The model's own end tokens, and the tokens that ended the run's training examples."""
    encoder, own = Encoder.of(learned), model.generation_config.eos_token_id
    stops = [*(own if isinstance(own, list) else [own]), encoder.tokenizer.eos_token_id]
    if learned["counts"]["chats"]:
        stops.append(encoder.tokenizer.get_added_vocab()[encoder.template.end_of_turn])
    return [token for token in dict.fromkeys(stops) if token is not None]
