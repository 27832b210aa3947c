"""Turns a document into token ids: as bytes, with a Hugging Face tokenizer, or with the user's function."""

import hashlib
import json
import numbers
import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from loader_workers.errors import StokerError, require, suggest
from loader_workers.store.retries import is_transient

_END_OF_BYTES = 0xFF
"""UTF-8 never uses this byte, so 256 ids are enough."""
_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.json)")


class Tokenizer:
    """A tokenizer as `Source.tokenize` uses it. It cuts nothing, pads nothing and adds no special token.

    Args:
        source: None for UTF-8 bytes. A name on the Hugging Face Hub; a `tokenizer.json`, its folder or its
            text; a tokenizer of `tokenizers` or `transformers`; or a function from text to ids, or an
            object with one as `encode`.
        end: The token, or the id, that ends each document. Default: the tokenizer's own.
    """

    end: int
    size: int | None
    """How many ids there are. None for a function."""
    json: str | None
    """The text of a Hugging Face tokenizer, from which `Tokenizer(json, end)` makes it again."""

    def __init__(self, source: Any = None, end: int | str | None = None) -> None:
        self.size, self.json = None, None
        self._function: Callable[[str], Any] | None = None
        self._backend: Any = None
        self._special: dict[int, str] = {}
        self._digest = "bytes"
        own_end: Any
        if source is None:
            self.size, own_end = 256, _END_OF_BYTES
        elif isinstance(source, str | os.PathLike):
            text, own_end = _read(os.fspath(source))
            self._load(text, "the tokenizer" if text is source else str(source))
        else:
            own_end = _end_of_object(source)
            if hasattr(backend := getattr(source, "backend_tokenizer", source), "to_str"):
                self._load(backend.to_str(), "the tokenizer")  # a copy, so the user's keeps its settings
            else:
                self._function, self._digest = _encoder_of(source), "function"
        self.end = self._id_of(own_end if end is None else end)

    def encode(self, text: str) -> np.ndarray:
        """The ids of the text, without the end token. What looks like a special token stays text."""
        if self._function:
            return token_ids(self._function(text))
        try:
            data = text.encode()
        except UnicodeEncodeError as error:
            raise StokerError(f"character {error.start + 1} of the text is half a surrogate pair") from None
        if self._backend is None:
            return np.frombuffer(data, np.uint8).astype(np.int64)
        ids = self._ids(text)
        if not self._special.keys().isdisjoint(ids):  # Unigram has special tokens as ordinary pieces too
            found = {id_: token for id_, token in self._special.items() if len(token) > 1 and token in text}
            spelled = {id_: self._ids(token[0]) + self._ids(token[1:]) for id_, token in found.items()}
            ids = [part for id_ in ids for part in spelled.get(id_, (id_,))]
        return np.array(ids, np.int64)

    def decode(self, ids: Sequence[int]) -> str:
        if self._function:
            raise StokerError("a tokenizer that was given as a function cannot decode")
        if self._backend is None:
            return bytes(map(int, ids)).decode(errors="replace")
        return self._backend.decode(list(map(int, ids)), skip_special_tokens=False)

    def fingerprint(self) -> str:
        """A hash of the tokenizer's content, wherever it was loaded from. A function's code is not hashed."""
        return f"{self._digest}-{self.end}"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_backend": None}  # the backend's pickle forgets `encode_special_tokens`

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self.json:
            self._load(self.json, "the tokenizer")

    def _ids(self, text: str) -> list[int]:
        # One text at a time, since `encode_batch` starts a thread pool, which does not survive a fork.
        return self._backend.encode(text, add_special_tokens=False).ids

    def _load(self, text: str, name: str) -> None:
        tokenizers = require("tokenizers", "tokenizers")
        try:
            settings = json.loads(text) | {"truncation": None, "padding": None}
            model = settings["model"]
            if model.get("dropout"):  # BPE dropout uses a generator that cannot be seeded
                model["dropout"] = None
            self.json = json.dumps(settings, separators=(",", ":"))
            self._backend = tokenizers.Tokenizer.from_str(self.json)
        except Exception as error:  # the library raises no class of its own
            problem = f"it has no {error}" if isinstance(error, KeyError) else error
            raise StokerError(f"{name} is not a Hugging Face tokenizer.json: {problem}") from None
        self._backend.encode_special_tokens = True
        self._special = {
            id_: token.content
            for id_, token in self._backend.get_added_tokens_decoder().items()
            if token.special and id_ != model.get("unk_id") and token.content != model.get("unk_token")
        }
        self.size = max(self._backend.get_vocab().values(), default=-1) + 1
        self._digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:32]

    def _id_of(self, end: Any) -> int:
        if end is None and self._backend:
            end = next((one for one in _USUAL_ENDS if self._backend.token_to_id(one) is not None), None)
        if end is None:
            saved = ', or name it as "eos_token" in a tokenizer_config.json beside it' if self.json else ""
            raise StokerError(f"the tokenizer names no token to end a document; give its id as end={saved}")
        id_ = self._backend.token_to_id(end) if isinstance(end, str) and self._backend else end
        if not (isinstance(id_, numbers.Integral) and 0 <= int(id_) < (self.size or 2**63)):
            raise StokerError(f"the tokenizer has no token {end!r} to end a document with")
        return int(id_)


def add_tokens(tokenizer: Tokenizer, field: str, row: Any) -> dict[str, Any]:
    value = field_of(row, field)
    if isinstance(value, bytes):
        try:
            value = value.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise StokerError(f"its {field!r} is not UTF-8, at byte {error.start + 1}") from None
    if not isinstance(value, str):
        return {**row, "tokens": token_ids(value, f"its {field!r} must be text or a list of token ids")}
    return {**row, "tokens": np.concatenate((tokenizer.encode(value), (tokenizer.end,)))}


def field_of(row: Any, field: str) -> Any:
    if not isinstance(row, Mapping):
        raise StokerError(f"it is a {type(row).__name__}, and must be a dict with the field {field!r}")
    if field not in row:
        names = [str(name) for name in row][:20]
        raise StokerError(f"it has no field {field!r}, only {', '.join(names)}{suggest(field, names)}")
    return row[field]


def token_ids(value: Any, rule: str = "tokens must be a list of ids") -> np.ndarray:
    try:
        ids = np.asarray(value)
    except ValueError:  # lists of several lengths
        ids = np.empty(())
    if ids.ndim != 1 or (len(ids) and (ids.dtype.kind not in "iu" or ids.min() < 0)):
        raise StokerError(f"{rule} (whole numbers from 0), not {value!r:.60}")
    return ids.astype(np.int64, copy=False)


def _read(source: str) -> tuple[str, str | None]:
    """The text of a tokenizer.json, and the end token that the tokenizer_config.json beside it names."""
    if source.startswith('{"'):
        return source, None
    path = Path(os.path.expanduser(source))
    config: Path | None
    if path.exists() or not _HUB_NAME.fullmatch(source):
        path = path / "tokenizer.json" if path.is_dir() else path
        config = path.with_name("tokenizer_config.json")
    else:
        path, config = _download(source)
    try:
        text = path.read_text("utf-8-sig")
        if not (config and config.exists()):
            return text, None
        path = config
        settings = json.loads(config.read_bytes())
        end = settings.get("eos_token") or settings.get("sep_token")
    except OSError as error:
        raise StokerError(f"cannot read the tokenizer {path}: {error.strerror}") from None
    except (ValueError, AttributeError):
        raise StokerError(f"{path} is not a JSON object; give a Hugging Face tokenizer.json") from None
    return text, end.get("content") if isinstance(end, dict) else end


def _download(name: str) -> tuple[Path, Path | None]:
    hub = require("huggingface_hub", "tokenizers")
    path = None
    try:
        path = Path(hub.hf_hub_download(name, "tokenizer.json"))
        return path, Path(hub.hf_hub_download(name, "tokenizer_config.json"))
    except Exception as error:
        if path and isinstance(error, hub.utils.EntryNotFoundError) and not is_transient(error):
            return path, None
        raise StokerError(
            f"the tokenizer {name} is not a file or a folder, and the Hugging Face Hub did not give it: "
            f"{' '.join(str(error).split())[:300]}"
        ) from None


def _end_of_object(source: Any) -> int | None:
    """The id of the end token, under the names that transformers, tiktoken and SentencePiece give it."""
    for name in "eos_token_id", "sep_token_id", "eot_token", "eos_id":
        value = getattr(source, name, None)
        if isinstance(value := value() if callable(value) else value, int) and value >= 0:
            return value
    return None


def _encoder_of(source: Any) -> Callable[[str], Any]:
    if hasattr(source, "split_special_tokens"):  # a "slow" tokenizer of transformers
        return partial(source.encode, add_special_tokens=False, split_special_tokens=True, verbose=False)
    encode = getattr(source, "encode_ordinary", None) or getattr(source, "encode", source)
    if not callable(encode):
        raise StokerError(
            f"a tokenizer is a name, a path, a function or an object with `encode`, not {source!r:.60}"
        )
    return encode
