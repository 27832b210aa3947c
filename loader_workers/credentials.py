"""Recognizes passwords and tokens, and keeps them out of all that is stored, logged or compared."""

import logging
import re
from collections.abc import Callable, Iterator
from typing import Annotated, Any, TypeAlias
from urllib.parse import unquote

Secret: TypeAlias = Annotated[str, "Secret"]
"""The type of a job's option that is never stored, logged or compared. It is given at every start."""

HIDDEN = "<secret>"
"""Stands where a secret was."""

_ISSUERS = (
    "api|access|account|auth|bearer|bot|license|oauth|private|refresh|sas|secret|session|"
    "anthropic|aws|azure|gh|github|gitlab|hf|hub|huggingface|openai|slack|wandb"
)
_SECRET_NAME = re.compile(
    rf"token|(.*_)?(password|passwd|passphrase|secret|credentials?|authorization|({_ISSUERS})_?(key|token))"
)
_URL_SECRETS = re.compile(
    # A name before the host is a token only in HTTP. Elsewhere it is a user or a container.
    r"(?:(?<=http://)|(?<=https://))(?P<token>[^\s/]+)(?=@)"
    # A password may hold an @ or a slash. Digits before a slash are a port.
    r"|(?:(?<=://)|(?<=\w:/))(?P<login>[^\s/:\[]*:(?:[^\s/]*|(?!\d+/)[^\s@]{0,200}))(?=@)"
    # A signature comes with other fields that change with it, such as its date.
    r"|(?<=\?)(?P<query>(?:[^\s?]*[&_-])?(?:sig|signature|token|key|apikey|auth|secret|password)=[^\s'\"]+)",
    re.IGNORECASE,
)
_SHORTEST_REPLACED = 4
"""Replacing a shorter secret wherever it occurs would garble the log, and so give it away."""

_remembered: set[str] = set()


def names_secret(name: str) -> bool:
    """Whether the name of an option, or a key in one, plainly says that its text is a secret."""
    return bool(_SECRET_NAME.fullmatch(name.lower().replace("-", "_")))


def redact(value: Any, is_secret: bool = False) -> Any:
    """An option's plain value, with `HIDDEN` in place of each secret."""
    return _replace(value, is_secret, lambda _: HIDDEN)


def is_redacted(value: Any) -> bool:
    return HIDDEN in str(value)


def without_hidden(value: Any) -> Any:
    """A redacted value as it would be had no secret been given."""
    if isinstance(value, dict):
        return {key: without_hidden(one) for key, one in value.items() if one != HIDDEN}
    if isinstance(value, list):
        return [without_hidden(one) for one in value if one != HIDDEN]
    return value.replace(f"{HIDDEN}@", "").replace(f"?{HIDDEN}", "") if isinstance(value, str) else value


def remember(value: Any, is_secret: bool = False) -> None:
    """From now on `hide` knows this value's secrets, which any library's error may quote."""
    _replace(value, is_secret, lambda secret: _remembered.update(_spellings(secret)))


def hide(text: str) -> str:
    """A message without the remembered secrets, and without those in any URL."""
    for secret in sorted(_remembered, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return redact(text)


class HidingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return hide(super().format(record))


def _replace(value: Any, is_secret: bool, replacement: Callable[[str], Any]) -> Any:
    if isinstance(value, dict):
        # An option such as fsspec's `storage_options` has its `key` beside its `secret`.
        inner = {key: is_secret or names_secret(str(key)) for key in value}
        inner |= {"key": True} if inner.get("secret") else {}
        return {key: _replace(one, inner[key], replacement) for key, one in value.items()}
    if isinstance(value, list | tuple):
        return [_replace(one, is_secret, replacement) for one in value]
    if is_secret and value not in (None, "") and not isinstance(value, bool):
        return replacement(str(value))
    if isinstance(value, str) and ":/" in value:
        return _URL_SECRETS.sub(lambda match: replacement(match[0]) or "", value)
    return value


def _spellings(secret: str) -> Iterator[str]:
    password = secret.partition(":")[2]
    for spelling in secret, secret.strip(), repr(secret)[1:-1], password, unquote(password):
        if len(spelling) >= _SHORTEST_REPLACED and spelling not in HIDDEN:
            yield spelling
