"""A shortcut to the answers of a chat without tools, which saves rendering it a second time."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

from trainer.recipes.finetune.forms import REASONING, Message

Span = tuple[int, int]
Shape = tuple[tuple[str, int, tuple[str, ...]], ...]
"""Each message's role, its weight, and the names of its fields."""

_TEXTS = "content", *REASONING
_SLOT = re.compile(r"Q7slot(\d+)x(\d)Q")


def shape_of(messages: Sequence[Message]) -> Shape | None:
    """None if a message has other fields, or a text whose start may belong to the generation prompt."""
    for message in messages:
        for field, text in message.items():
            if field in _TEXTS:
                if type(text) is not str or text[:1] in "<[" or text[0].isspace():
                    return None
            elif field not in ("role", "weight"):
                return None
    return tuple([(message["role"], message.get("weight", 1), tuple(message)) for message in messages])


def sample_chat(shape: Shape) -> list[Message]:
    def message(turn: int, role: str, weight: int, fields: tuple[str, ...]) -> Message:
        slots = {field: f"Q7slot{turn}x{number}Q" for number, field in enumerate(_TEXTS)}
        return {field: {"role": role, "weight": weight, **slots}[field] for field in fields}

    return [message(turn, *one) for turn, one in enumerate(shape)]


class Outline:
    """The template's own text in a sample chat, and where the answers start and end in that text."""

    def __init__(self, text: str, spans: Sequence[Span]) -> None:
        self._pieces = _SLOT.split(text)[::3]
        self._slots = [(int(turn), _TEXTS[int(field)]) for turn, field in _SLOT.findall(text)]
        starts = [0, *(slot.end() for slot in _SLOT.finditer(text))]

        def place(at: int) -> tuple[int, int]:
            piece = bisect_right(starts, at) - 1
            return 2 * piece, at - starts[piece]

        self._spans = [(place(start), place(end)) for start, end in spans]

    def spans(self, text: str, messages: Sequence[Message]) -> list[Span] | None:
        """None unless `text` is exactly the outline, filled with these messages as they are or trimmed."""
        parts = [""] * (2 * len(self._pieces) - 1)
        parts[::2], parts[1::2] = self._pieces, [messages[turn][field] for turn, field in self._slots]
        if "".join(parts) != text:
            parts[1::2] = map(str.rstrip, parts[1::2])
            if "".join(parts) != text:
                return None
        starts = [0, *accumulate(map(len, parts))]
        return [(starts[first] + start, starts[last] + end) for (first, start), (last, end) in self._spans]
