"""Data that the loaders of a machine share: `Cached` examples, and a `SharedList` of records."""

from loader_workers.cache.cached import Cached
from loader_workers.cache.shared_list import SharedList

__all__ = ["Cached", "SharedList"]
