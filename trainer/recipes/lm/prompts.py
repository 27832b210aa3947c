"""Continue prompts, one line of output for each."""

import re
import zlib

import torch

from loader_workers.data.shards import Tokenizer
from trainer import StokerError
from trainer.recipes.lm.model import GPT

# Everything that a terminal or `str.splitlines` would act on, and the escape character itself.
_ESCAPED = re.compile(r"[\\\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029]")


def continue_text(model: GPT, prompt: str, length: int, temperature: float) -> str:
    """The prompt and `length` more bytes, in which a line break is written as `\\n`."""
    added = bytes(sample(model, list(f"\n{prompt}".encode()), length, temperature)).decode(errors="replace")
    return prompt + _on_one_line(added)


def continue_document(tokenizer: Tokenizer, model: GPT, prompt: str, length: int, temperature: float) -> str:
    """The prompt as the start of a document, and up to `length` more tokens of it."""
    ids = tokenizer.encode(prompt).tolist()
    added = sample(model, [tokenizer.end, *ids], length, temperature, stop=tokenizer.end)
    # Decoded together, since whether a token starts with a space can depend on what is before it.
    start, whole = tokenizer.decode(ids), tokenizer.decode(ids + added)
    return prompt + _on_one_line(whole[len(start) :] if whole.startswith(start) else tokenizer.decode(added))


def _on_one_line(text: str) -> str:
    return _ESCAPED.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def continue_ids(model: GPT, prompt: str, length: int, temperature: float) -> str:
    """The prompt's ids and `length` more, with spaces between them."""
    words = prompt.split()
    vocabulary = model.tokens.num_embeddings
    for word in words:
        if not (word.isdecimal() and len(word) < 10 and int(word) < vocabulary):
            raise StokerError(f"this model reads token ids from 0 to {vocabulary - 1}, not {word[:40]!r}")
    ids = [int(word) for word in words]
    return " ".join(map(str, ids + sample(model, ids, length, temperature))) if ids else ""


@torch.no_grad()
def sample(model: GPT, prompt: list[int], length: int, temperature: float, stop: int = -1) -> list[int]:
    ids = prompt[-model.context :]
    start = len(ids)
    # Seeded by the prompt, so that a continuation does not depend on the lines before it.
    generator = torch.Generator().manual_seed(zlib.crc32(repr(ids).encode()))
    for _ in range(length):
        window = torch.tensor([ids[-model.context :]], device=model.tokens.weight.device)
        logits = model(window)[0, -1].float().cpu()
        if temperature:
            ids.append(int(torch.multinomial((logits / temperature).softmax(-1), 1, generator=generator)))
        else:
            ids.append(int(logits.argmax()))
        if ids[-1] == stop:
            return ids[start:-1]
    return ids[start:]
