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
"""A URL stays text, since `Path` would drop a slash. A `Path` is saved as an absolute one."""

_CREDENTIALS = re.compile(r"^(?:s3|gs)://[^/]*:.*@|\?.*=")
_BAD_ROWS_AT_THE_START = 1000


def refuse_credentials(**options: Location | None) -> None:
    """A bucket's URL takes no key. A query may hold a secret under any name, so none is stored."""
    for name, value in options.items():
        if isinstance(value, str) and _CREDENTIALS.search(value):
            raise StokerError(
                f"--job.{name} has a password or a query in its URL; "
                "give credentials in the environment, or in the store's own configuration file"
            )


def is_held_out(content: bytes, share: float) -> bool:
    """By a hash of the content, so that copies are on the same side, in whichever files they lie."""
    return zlib.crc32(content) < share * 2**32


def readable(source: Iterable[Any]) -> Iterator[Any]:
    """The rows that are not bad, for `Job.learn`. Training reports the others, unless they are all bad."""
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
