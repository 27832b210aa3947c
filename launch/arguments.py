"""The types of the `stoker` command's arguments."""

from argparse import ArgumentTypeError
from pathlib import Path


def path(text: str) -> Path:
    if not text:  # `Path` would take it for the working directory
        raise ArgumentTypeError("it is empty, as from a variable that is not set")
    return Path(text).expanduser()


def path_or_url(text: str) -> Path | str:
    return text if "://" in text else path(text)
