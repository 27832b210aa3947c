"""`BatchQueue`: the loaders and their queue, for a training loop of your own."""

from loader_workers.batch_queue.queue import BatchQueue

__all__ = ["BatchQueue"]
