"""Files on a disk or at a URL, for `Shards` and for `--mirror`. Nothing here imports torch.

`base.py` has `Store`, `opening.py` chooses its subclass for a URL, and `retries.py` says what is retried.
"""
