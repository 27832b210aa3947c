"""jsonargparse's importing functions. Not every version that we support can be told to import nothing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from jsonargparse import _actions, _typehints

import_object = _typehints.import_object


@contextmanager
def imports_replaced(look_up: Callable[[str], Any]) -> Iterator[None]:
    """jsonargparse calls `look_up` with each dotted path that it would have imported."""

    def stand_in(path: Any, *_: Any, **__: Any) -> Any:
        return look_up(str(path))

    with (
        patch.object(_typehints, "import_object", stand_in),
        patch.object(_actions, "import_object", stand_in),
        patch.object(_typehints, "is_importable_module_path", stand_in, create=True),  # it imports parents
    ):
        yield
