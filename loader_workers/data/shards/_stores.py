"""Only until `_windows.py` imports `Closed` from `loader_workers.store.base`. Then delete this file."""

from loader_workers.store.base import Closed as Closed
