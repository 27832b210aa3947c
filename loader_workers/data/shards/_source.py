"""The stages that any source of rows offers."""

from loader_workers.data.shards._base import Resumable


class Source(Resumable):
    """`Shards`, or a stage after it."""
