"""The numbers that a job sends to its data sets with `Run.publish`."""

from collections.abc import Mapping
from typing import Any

from trainer.stateful import Stateful


class PublishedValues(Stateful):
    def __init__(self) -> None:
        self.current: dict[str, float] = {}
        """Published before this step. The dict is replaced and never changed, since permits refer to it."""
        self.pending: dict[str, float] = {}
        """Published during this step."""

    def commit(self) -> None:
        if self.pending:
            self.current, self.pending = self.current | self.pending, {}

    def state_dict(self) -> dict[str, Any]:
        return {"values": self.current, "published": self.pending}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.current, self.pending = saved["values"], saved["published"]


def to_number(value: Any) -> Any:
    """A one-element tensor or array as a Python number."""
    return value.item() if hasattr(value, "item") else value
