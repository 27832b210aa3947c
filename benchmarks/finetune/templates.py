"""Runs the chat encoder on every template that TRL ships, beside transformers: `make template-check`.

A pair of a template and a chat passes if the encoder gives transformers' tokens and the right mask, or
refuses for a reason that the manual gives and that transformers' own text confirms. The mask is right if:

- it covers every word that the assistant wrote, and none of any other message;
- each answer ends in a special token, and a chat's last message in a stop token;
- where the template has `{% generation %}` marks, it is transformers' mask, but for the known differences.
"""

import argparse
import json
import re
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from transformers import PreTrainedTokenizerFast

from benchmarks.finetune.throughput import install_trl
from trainer import StokerError
from trainer.recipes.finetune import ChatEncoder

_SPECIAL = re.compile(r"<[|｜][^<>\s'\"]*>|<[^<>\s'\"]*[|｜]>|</?[a-z_]+>|\[/?[A-Z_]+\]")
_WORD = re.compile(r"(?:mine|theirs)\d+x")
_TOOL = {
    "type": "function",
    "function": {
        "name": "boil",
        "description": "Boils water.",
        "parameters": {
            "type": "object",
            "properties": {"kettle": {"type": "string", "description": "Which one."}},
            "required": ["kettle"],
        },
    },
}


def _chats() -> Iterator[tuple[str, dict[str, Any]]]:
    """Each word says whether the assistant wrote it."""
    numbers = iter(range(1000))

    def said(role: str, form: str = "{}") -> dict[str, Any]:
        return {"role": role, "content": form.format(f"theirs{next(numbers)}x")}

    def mine() -> str:
        return f"mine{next(numbers)}x"

    def answer(form: str = "{}", reasons: bool = False) -> dict[str, Any]:
        message = {"role": "assistant", "content": form.format(mine(), mine())}
        return message | ({"reasoning_content": mine()} if reasons else {})

    def calls(count: int = 1, as_json: bool = False, **fields: str) -> dict[str, Any]:
        def call(number: int) -> dict[str, Any]:
            arguments = {"kettle": mine()}
            function = {"name": "boil", "arguments": json.dumps(arguments) if as_json else arguments}
            return {"id": f"call0000{number}", "type": "function", "function": function}

        return {"role": "assistant", "content": "", "tool_calls": [*map(call, range(count))], **fields}

    def result(number: int = 0, form: str = "{}") -> dict[str, Any]:
        return said("tool", form) | {"name": "boil", "tool_call_id": f"call0000{number}"}

    def user(form: str = "{}") -> dict[str, Any]:
        return said("user", form)

    thought = "<think>\n{}\n</think>\n\n{}"
    for name, messages in {
        "one turn": [user(), answer()],
        "three turns": [user(), answer(), user(), answer(), user(), answer()],
        "system": [said("system"), user(), answer(), user(), answer()],
        "spaces": [user(" {}\n"), answer("\n{} \n"), user('"{}" é </b>\n\n'), answer("{}\n\n{} ")],
        "ends with a question": [user(), answer(), user()],
        "starts with an answer": [answer(), user(), answer()],
        "two answers in a row": [user(), answer(), answer(), user(), answer()],
        "trailing spaces": [user("{} \n"), answer("{}\n\n"), user("{} /nothink"), answer("{} ")],
        "an empty answer": [user(), answer(""), user(), answer("")],
        "reasoning": [user(), answer(reasons=True)],
        "reasoning twice": [user(), answer(reasons=True), user(), answer(reasons=True)],
        "reasoning in the content": [user(), answer(thought), user(), answer(thought)],
        "tool: last": [user(), calls()],
        "tool: result": [said("system"), user(), calls(), result(), answer(), user(), answer()],
        "tool: JSON": [user(), calls(as_json=True), result(), answer()],
        "tool: empty result": [user(), calls(), result(form=""), answer()],
        "tool: JSON result": [user(), calls(), result(form='{{"a": "{}"}}'), answer()],
        "tool: two calls": [user(), calls(2), result(), result(1), answer()],
        "tool: two rounds": [user(), calls(), result(), calls(), result(), answer()],
        "tool: with text": [user(), calls(content=mine()), result(), answer()],
        "tool: reasoning": [user(), calls(reasoning_content=mine()), result(), answer(reasons=True)],
    }.items():
        yield name, {"messages": messages, "tools": [_TOOL] if name.startswith("tool") else None}
        if name in ("tool: JSON", "tool: two rounds"):  # some templates show calls, but no list of tools
            yield f"{name}, unlisted", {"messages": messages, "tools": None}


def _tokenizer(template: str) -> Any:
    """One token for each byte, and one for each tag in the template, since TRL ships no tokenizers."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(sorted({"<s>", "</s>", *_SPECIAL.findall(template)}))
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def _by_transformers(tokenizer: Any, row: dict[str, Any]) -> tuple[list[int], np.ndarray] | None:
    """With the arguments as objects or else as JSON, and the contents as strings or else as parts."""

    def variant(message: dict[str, Any], as_json: bool, as_parts: bool) -> dict[str, Any]:
        message = json.loads(json.dumps(message))
        for call in message.get("tool_calls", ()):
            given = call["function"]["arguments"]
            parsed = json.loads(given) if isinstance(given, str) else given
            call["function"]["arguments"] = json.dumps(parsed) if as_json else parsed
        return message | ({"content": [{"type": "text", "text": message["content"]}]} if as_parts else {})

    has_marks = bool(re.search(r"\{%-?\s*generation", tokenizer.chat_template))
    for as_json, as_parts in (False, False), (True, False), (False, True):
        messages = [variant(one, as_json, as_parts) for one in row["messages"]]
        try:
            out = tokenizer.apply_chat_template(
                messages, row["tools"], return_assistant_tokens_mask=has_marks
            )
        except Exception:
            continue
        text = tokenizer.decode(out["input_ids"])
        if _WORD.search(text) and "{'kettle" not in text and "'type': 'text'" not in text:
            return out["input_ids"], np.array(out.get("assistant_masks", []), bool)
    return None


def _judge_refusal(error: str, text: str, row: dict[str, Any]) -> str:
    lost = set(_WORD.findall(json.dumps(row))) - set(_WORD.findall(text))
    if "leaves out `tools`" in error and "Boils water" not in text:
        return "refused: the template leaves out the tools"
    if "leaves out" in error and lost:
        kind = (
            "reasoning"
            if "reasoning" in error
            else "a tool call"
            if "tool_calls" in error
            else "a message's content"
        )
        return f"refused: the template leaves out {kind}"
    if "no special token after an answer" in error:
        return "refused: the template has no stop token"
    return f"WRONG: refused with: {error[:70]}"


def _judge_mask(encoder: ChatEncoder, ids: np.ndarray, ours: np.ndarray, theirs: np.ndarray) -> str:
    decode = encoder.tokenizer.decode
    if any(word.startswith("theirs") for word in _WORD.findall(decode(ids[ours]))):
        return "WRONG: a loss on another's words"
    if any(word.startswith("mine") for word in _WORD.findall(decode(ids[~ours]))):
        return "WRONG: no loss on the assistant's words"
    ends, added = ids[ours & ~np.append(ours[1:], False)], encoder.tokenizer.get_added_vocab().values()
    is_last = not _WORD.search(decode(ids[np.flatnonzero(ours)[-1] :]))
    if (is_last and ends[-1] not in encoder.stop_tokens) or not {*ends} <= {*added}:
        return "trained: the template joins two answers" if not len(theirs) else "WRONG: no stop token"
    if not len(theirs):
        return "trained: the template has no marks to compare with"
    theirs = np.append(theirs, ours[len(theirs) :])
    fewer, more = decode(ids[theirs & ~ours]), decode(ids[ours & ~theirs])
    if not fewer.strip() and not more.strip():
        return "trained: transformers' mask, white space apart"
    if "mine" in more:
        return "trained: also on reasoning that the template's marks leave out"
    rest = re.sub(r"assistant|model|thought", "", _SPECIAL.sub("", fewer + more))
    if not rest.strip():
        return "trained: transformers' mask, but for a header, an empty reasoning block or a final EOS"
    return f"WRONG: without {fewer!r:.40} and with {more!r:.40}"


def judge(encoder: ChatEncoder, row: dict[str, Any]) -> tuple[str, str]:
    """The verdict, and the text with « and » around what has a loss."""
    tokenizer = encoder.tokenizer
    if not (expected := _by_transformers(tokenizer, row)):
        return "transformers cannot render it", ""
    try:
        ids, has_loss = encoder.encode(row)
    except StokerError as error:
        return _judge_refusal(str(error), text := tokenizer.decode(expected[0]), row), text
    edges = np.flatnonzero(np.diff(has_loss, prepend=False, append=False))
    parts = [tokenizer.decode(part) for part in np.split(ids, edges)]
    shown = "".join(f"«{part}»" if number % 2 else part for number, part in enumerate(parts))
    added = ids[len(expected[0]) :].tolist()
    if (
        ids[: len(expected[0])].tolist() != expected[0]
        or len(added) > 1
        or not {*added} <= {*encoder.stop_tokens}
    ):
        return "WRONG: other tokens", shown
    return _judge_mask(encoder, ids, has_loss, expected[1]), shown


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--show", default="WRONG", help="print the pairs whose name or verdict has this text")
    show = parser.parse_args().show
    paths = sorted(Path(install_trl(), "trl/chat_templates").glob("*.jinja"))
    verdicts = Counter[str]()
    for path in paths:
        encoder = ChatEncoder(_tokenizer(path.read_text()))
        for name, row in _chats():
            verdict, text = judge(encoder, row)
            verdicts[verdict] += 1
            if show in (line := f"{path.stem}, {name}: {verdict}"):
                print(f"{line}\n    {text[-500:]!r}")
    print(f"{len(paths)} templates, {verdicts.total():,} pairs")
    for verdict, count in sorted(verdicts.items()):
        print(f"{count:6,}  {verdict}")
    return any(verdict.startswith("WRONG") for verdict in verdicts)


if __name__ == "__main__":
    sys.exit(main())
