"""Brings the loaders' states that an earlier release saved into today's form, as they are loaded.

Where the old state must go on giving the old batches, its migration sets a flag that says so.
"""

from collections.abc import Mapping
from typing import Any


def data_loader_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """Release 0e2fe13 had the first rules of seeding, and did not save what `set_epoch` gave to `Shards`."""
    stream = state.get("stream")
    return {"seeding": 1, **state, "stream": stream and {"set_epochs": {}, **stream}}


def layout(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Release 0e2fe13 showed every Hugging Face stream its worker and its epoch."""
    return {"keeps_rows": False, **fields}
