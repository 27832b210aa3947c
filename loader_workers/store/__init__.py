"""Files on a disk or at a URL, for `Shards` and for `--mirror`. Nothing here imports torch.

`base.py` has the interface, `opening.py` chooses its implementation, and `retries.py` says what is retried.
"""
