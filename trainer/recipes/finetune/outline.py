"""A shortcut to the answers of a plain chat, which saves rendering it a second time."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

from trainer.recipes.finetune.forms import Message

Span = tuple[int, int]
Shape = tuple[tuple[str, int], ...]
"""Each message's role and weight."""

_SLOT = re.compile(r"Q7slot(\d+)Q")


def shape_of(messages: Sequence[Message]) -> Shape | None:
    """None if a message has other fields, or if it starts as a generation prompt may end, as with a tag."""
    for message in messages:
        first = message["content"][:1]
        if len(message) > 2 + ("weight" in message) or first in "<[" or first.isspace():
            return None
    return tuple([(message["role"], message.get("weight", 1)) for message in messages])


def sample_chat(shape: Shape) -> list[Message]:
    return [
        {"role": role, "content": f"Q7slot{turn}Q"} | ({} if weight else {"weight": 0})
        for turn, (role, weight) in enumerate(shape)
    ]


class Outline:
    """The template's own text in a sample chat, and where the answers start and end in that text."""

    def __init__(self, text: str, spans: Sequence[Span]) -> None:
        parts = _SLOT.split(text)
        self._pieces, self._turns = parts[::2], list(map(int, parts[1::2]))
        starts = [0, *(slot.end() for slot in _SLOT.finditer(text))]

        def place(at: int) -> tuple[int, int]:
            piece = bisect_right(starts, at) - 1
            return 2 * piece, at - starts[piece]

        self._spans = [(place(start), place(end)) for start, end in spans]

    def spans(self, text: str, messages: Sequence[Message]) -> list[Span] | None:
        """None unless `text` is exactly the outline, filled with these messages as they are or trimmed."""
        parts = [""] * (2 * len(self._pieces) - 1)
        parts[::2], parts[1::2] = self._pieces, [messages[turn]["content"] for turn in self._turns]
        if "".join(parts) != text:
            parts[1::2] = map(str.rstrip, parts[1::2])
            if "".join(parts) != text:
                return None
        starts = [0, *accumulate(map(len, parts))]
        return [(starts[first] + start, starts[last] + end) for (first, start), (last, end) in self._spans]
