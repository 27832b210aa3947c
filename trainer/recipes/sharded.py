"""What the recipes that take `--job.shards` share."""

import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from jsonargparse.typing import restricted_string_type

from loader_workers import BadRow, StokerError

if TYPE_CHECKING:
    Url = str
else:
    Url = restricted_string_type("URL", r"^[\w:+.-]+://")

Location: TypeAlias = Url | Path
"""A URL stays a string, since `Path` would turn `//` into `/`. A `Path` is saved as an absolute path."""

_CREDENTIALS = re.compile(r"^(?:s3|gs)://[^/]*:.*@|\?.*=")
_BAD_ROWS_AT_THE_START = 1000


def refuse_credentials(**options: Location | None) -> None:
    """Refuse a bucket's URL with a password, and any URL with a query, which may hold a secret."""
    for name, value in options.items():
        if isinstance(value, str) and _CREDENTIALS.search(value):
            raise StokerError(
                f"--job.{name} has a password or a query in its URL; leave that out, and "
                "give any credentials in the environment, or in the store's own configuration file"
            )


def is_held_out(content: bytes, share: float) -> bool:
    """A hash of the content decides, so that duplicates are never split between training and validation."""
    return zlib.crc32(content) < share * 2**32


def readable(source: Iterable[Any]) -> Iterator[Any]:
    """The good rows, for `Job.learn`. Bad rows are left for training to report, unless no row is good."""
    rows, found = iter(source), False
    errors: list[BadRow] = []
    while len(errors) < _BAD_ROWS_AT_THE_START:
        try:
            row = next(rows)
        except StopIteration:
            break
        except BadRow as error:
            if not found:
                errors.append(error)
        else:
            found = True
            yield row
    if errors and not found:
        raise errors[0]
