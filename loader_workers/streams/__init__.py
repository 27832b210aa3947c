"""How a loader reads an `IterableDataset`, and how it resumes one after a restart or a loader's death.

`resumable.py` has the iterator. A job and a `BatchQueue` read through it in partitions, each with seeds from
the plan. A `DataLoader` reads through it in workers, each with the seeds that torch would give.
"""
