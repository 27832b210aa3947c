"""The arguments that `DataLoader` has beyond torch's."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch

from loader_workers.errors import StokerError
from loader_workers.options import LoaderOptions
from loader_workers.protocol.addresses import split_address


@dataclass
class OwnArguments:
    """These are kept in an object of their own, since a user's subclass may have its own `device`."""

    device: torch.device | str | int | None = None
    hosts: str | Sequence[str] | None = None
    keys: str | os.PathLike[str] | None = None
    insecure: bool = False
    stream: str = "train"
    hang_seconds: float = LoaderOptions.hang_seconds
    check_batches: bool = True

    def __post_init__(self) -> None:
        if self.hang_seconds is None or not self.hang_seconds > 0:
            raise ValueError(
                f"hang_seconds must be above 0, or math.inf for no limit, not {self.hang_seconds}"
            )
        if isinstance(self.device, str):
            self.device = torch.device(self.device)
        if self.hosts is None:
            if unused := self.given().keys() & {"keys", "insecure", "stream"}:
                raise ValueError(f"{min(unused)}= is for loader hosts, and needs hosts=")
            return
        listed = self.hosts.split(",") if isinstance(self.hosts, str) else self.hosts
        self.hosts = [address.strip() for address in listed]
        if not self.hosts:
            raise StokerError("hosts is an empty list; give at least one address, or None")
        for address in self.hosts:
            split_address(address)

    def given(self) -> dict[str, Any]:
        """The arguments that differ from their defaults."""
        return {
            one.name: getattr(self, one.name)
            for one in fields(self)
            if getattr(self, one.name) != one.default
        }
