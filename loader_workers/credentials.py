"""Recognizes passwords and tokens, and keeps them out of all that is stored, logged or compared."""

import logging
import re
from collections.abc import Callable, Iterator
from typing import Annotated, Any, TypeAlias
from urllib.parse import quote, quote_plus, unquote

Secret: TypeAlias = Annotated[str, "Secret"]
"""The type of a job's option that is never stored, logged or compared. It is given at every start."""

HIDDEN = "<secret>"
"""Takes the place of a secret."""

_PURPOSES = (
    "api|access|account|auth|bearer|bot|client|deploy|download|license|login|oauth|private|read|refresh|sas|"
    "secret|security|service|session|upload|write|"
    "anthropic|aws|azure|gh|github|gitlab|hf|hub|huggingface|openai|slack|wandb"
)
_SECRET_NAME = re.compile(
    r"token|(.*_)?(password|passwd|passphrase|db_pass|secret|credentials?|auth|authorization|cookie|jwt|pat"
    rf"|connection_string|({_PURPOSES})_?(key|token)|api_(keys|tokens))"
)
_LOGIN = re.compile(
    # A name before the host is a token only in HTTP. Elsewhere it is a user or a container.
    r"(?:(?<=http://)|(?<=https://))[^\s/?]+(?=@)"
    # A password may hold an @ or a slash. Digits before a slash are a port.
    r"|(?:(?<=://)|(?<=\w:/))[^\s/:\[]*:(?:[^\s/]*|(?!\d+/)[^\s@]{0,200})(?=@)",
    re.IGNORECASE,
)
_PASSWORD = r"[^/@]*:(?!\d+/).*@"
"""After the :// of text that is known to be one URL, in which a password may hold any character."""
_NAME_BEFORE_HOST = ("abfs", "abfss", "az", "ftp", "hdfs", "oci", "sftp", "smb", "ssh")
"""Protocols in which `name@host` gives a user or a container, and never a token."""
_FIELD = re.compile(r"((?<=[?&;])[\w-]{1,40}|\b[Pp]assword)=([^\s&;'\"]+)")
"""A `name=value` in a query, or in a database's connection string."""
_BESIDE_A_SIGNATURE = re.compile(
    r"(x-amz-[\w-]+|x-goog-[\w-]+|expires|policy|key-pair-id|awsaccesskeyid|googleaccessid"
    r"|s[eiprstv]|spr|sip|srt|sk(oid|tid|[tesv]))=",
    re.IGNORECASE,
)
"""The fields that change with a signed URL's signature, such as its dates."""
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
    if not isinstance(value, str):
        return value
    start, _, query = value.replace(f"{HIDDEN}@", "").partition("?")
    if HIDDEN in query:
        fields = [one for one in query.split("&") if HIDDEN not in one and not _BESIDE_A_SIGNATURE.match(one)]
        return "?".join(filter(None, [start, "&".join(fields)]))
    return value.replace(f"{HIDDEN}@", "").replace(HIDDEN, "")


def without_credentials(url: str) -> str:
    """A file's URL as errors and positions show it: with no login and no query, whatever they hold."""
    if "://" not in url:
        return url
    url = re.sub(r"^(https?://[^/?]*/[^?]*)\?[^/@]*=.*", r"\1", url)  # first, since a query may hold an @
    url = re.sub(rf"(?<=://)(?:{_PASSWORD}|[^/]*@)", "", url)
    return re.sub(r"\?.*" if url.startswith("http") else r"\?[^/]*=.*", "", url)


def may_hold_secret(url: str) -> bool:
    """Whether the URL has a password, a token or any query."""
    protocol, _, rest = url.partition("://")
    has_token = "@" in rest.partition("/")[0] and protocol not in _NAME_BEFORE_HOST
    return has_token or "?" in rest or bool(re.match(_PASSWORD, rest))


def remember(value: Any, is_secret: bool = False) -> None:
    """From now on `hide` knows this value's secrets, which any library's error may quote."""

    def note(secret: str) -> str:
        _remembered.update(_spellings(secret))
        return HIDDEN

    _replace(value, is_secret, note)


def hide(text: str) -> str:
    """The text without the remembered secrets, and without the secrets of any URL in it."""
    for secret in sorted(_remembered, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return redact(text)


class HidingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return hide(super().format(record))


def _replace(value: Any, is_secret: bool, replacement: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        # An option such as fsspec's `storage_options` has its `key` beside its `secret`.
        inner = {key: is_secret or names_secret(str(key)) for key in value}
        inner |= {"key": True} if inner.get("secret") else {}
        return {key: _replace(one, inner[key], replacement) for key, one in value.items()}
    if isinstance(value, list | tuple):
        return [_replace(one, is_secret, replacement) for one in value]
    if is_secret and value not in (None, "") and not isinstance(value, bool):
        return replacement(str(value))
    if not isinstance(value, str):
        return value
    value = _LOGIN.sub(lambda login: replacement(login[0]), value)
    return _FIELD.sub(
        lambda one: f"{one[1]}={replacement(one[2]) if _is_secret_field(one) else one[2]}", value
    )


def _is_secret_field(field: re.Match[str]) -> bool:
    name, value = field[1].lower(), field[2]
    is_api_key = name == "key" and not re.search("[./%]", value)  # and not a file's name
    return is_api_key or names_secret(name) or name.rpartition("-")[2] in ("sig", "signature")


def _spellings(secret: str) -> Iterator[str]:
    """The secret as Python or a URL would quote it. For `user:password`, also the password alone."""
    for part in secret, secret.strip(), secret.partition(":")[2]:
        for spelling in part, repr(part)[1:-1], quote(part), quote_plus(part), unquote(part):
            if len(spelling) >= _SHORTEST_REPLACED and spelling not in HIDDEN:
                yield spelling
