"""The tokens of a run that an earlier release began, which must go on with the same batches."""

import re
from functools import cached_property
from typing import Any

import numpy as np

from trainer import StokerError
from trainer.recipes.finetune.encoder import Encoded, Rendered, RowEncoder
from trainer.recipes.finetune.forms import Message, is_trained_on
from trainer.recipes.finetune.outline import Span
from trainer.recipes.finetune.template import QUESTION

_MARKED = {"role": "assistant", "content": "Q7mark7Q"}


class EarlierEncoder(RowEncoder):
    """It leaves tool arguments as they are, always adds BOS, and finds answers by rendering in parts."""

    @property
    def stop_tokens(self) -> list[int]:
        return [self.tokenizer.convert_tokens_to_ids(self._closing[0])]

    @cached_property
    def _closing(self) -> tuple[str, str, str]:
        """The end-of-turn token, the text after an answer up to that token's end, and the text after that."""
        added = sorted(filter(str.strip, self.tokenizer.get_added_vocab()), key=len, reverse=True)
        closing = self._template(None).render([QUESTION, _MARKED]).partition(_MARKED["content"])[2]
        if not (token := re.search("|".join(map(re.escape, added)) or "(?!)", closing)):
            raise StokerError("the chat template puts no special token after an answer")
        return token[0], closing[: token.end()], closing[token.end() :]

    @cached_property
    def _has_prompt(self) -> bool:
        render = self._template(None).render
        return render([QUESTION], prompt=True) != render([QUESTION])

    def _answers(self, messages: list[Message], tools: Any) -> tuple[str, list[Span]]:
        whole = self._template(tools).render(messages, tools)
        turns = [turn for turn, message in enumerate(messages) if is_trained_on(message)]
        return whole, [self._span(whole, messages, tools, turn) for turn in turns]

    def _span(self, whole: str, messages: list[Message], tools: Any, turn: int) -> Span:
        render, (_, closing, after_closing) = self._template(tools).render, self._closing
        start = end = None
        if turn and self._has_prompt:
            prompt = render(messages[:turn], tools, prompt=True)
            start = len(prompt) if whole.startswith(prompt) else None
        if whole.startswith(so_far := render(messages[: turn + 1], tools).removesuffix(after_closing)):
            end = len(so_far)
        if start is None or end is None:
            marked = render([*messages[:turn], _MARKED, *messages[turn + 1 :]], tools)
            before, *rest = marked.split(_MARKED["content"])
            if start is None and len(rest) == 1 and whole.startswith(before):
                start = len(before)
            if end is None and len(rest) == 1 and whole.endswith(rest[0]) and rest[0].startswith(closing):
                end = len(whole) - len(rest[0]) + len(closing)
        if start is None or end is None or start >= end:
            raise StokerError(f"message {turn + 1} cannot be found in the rendered chat")
        return start, end

    def has_start(self, text: str) -> bool:
        return False

    def _with_ends(self, plain: Rendered, ids: np.ndarray, has_loss: np.ndarray) -> Encoded:
        end = self.tokenizer.eos_token_id
        kept = len(ids) - (ids[-1:].tolist() == [end])
        return Encoded(np.append(ids[:kept], end), np.append(has_loss[:kept], True))
