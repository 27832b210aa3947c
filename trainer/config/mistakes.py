"""Refuses text that an option's type allows, but that the user cannot have meant."""

import re
from collections.abc import Mapping
from typing import Any

from loader_workers import StokerError
from loader_workers.config.parsing import NO_VALUE, empty_option

_LOCATIONS = ("out", "resume", "init", "mirror", "keys")
_NO_NAMES = ("true", "false", "yes", "no", "on", "off", "none", "null", "nil", "~")
"""People give these to turn something on or off. Only `null` in lower case unsets an option."""
_SWITCHED_ON = {"mirror": "a URL or a path", "report.wandb": "a project's name"}
"""The options that turn a feature on by naming something, and what they take."""
_COLLAPSED_URL = re.compile(r"(?:^|/)\W*([A-Za-z][\w+.-]+):/(?!/)")
"""What `pathlib.Path` makes of a URL."""
_LIKE_A_URL = re.compile(r"[^/]*[:$]|\w+//")
"""Such as rclone's `remote:bucket`, a URL in quotes, or a variable that nothing has expanded."""


def refuse_mistakes(values: Mapping[str, Any]) -> None:
    """`values` are those that the user or the job has given, before they are parsed."""
    for key in dict.fromkeys([*_LOCATIONS, *_SWITCHED_ON]):
        if values.get(key) not in (None, "null") and values[key] is not NO_VALUE:
            _check_name(key, str(values[key]))
    if re.search(r"\d\s+\d", str(per_step := values.get("batch.per_step"))):
        raise StokerError(f"--batch.per_step cannot be {per_step!r}; a number has no space in it")


def _check_name(key: str, text: str) -> None:
    if not text.strip():
        raise empty_option(key)
    if text.lower() in _NO_NAMES or (key in _SWITCHED_ON and text in ("0", "1")):
        folder = f", or for a folder of that name ./{text}" if key in _LOCATIONS else ""
        raise StokerError(
            f"--{key} cannot be {text!r}; it takes {_SWITCHED_ON.get(key, 'a path')}. "
            f"To do without it, leave it out or give null{folder}"
        )
    if key not in _LOCATIONS or re.match(r"[A-Za-z][\w+.:-]*://", text):
        return
    if match := _COLLAPSED_URL.search(text):
        raise StokerError(
            f"--{key} has '{match[1]}:/' with one slash, as pathlib.Path makes of a URL; "
            f"give a URL as text that begins with {match[1]}://"
        )
    if re.match(r"[^/]*://", text) or (key == "mirror" and _LIKE_A_URL.match(text)):
        raise StokerError(
            f"--{key} is neither a plain path nor a URL such as s3://bucket/runs/a: {text!r}. "
            "To name a local folder so, begin it with ./"
        )
