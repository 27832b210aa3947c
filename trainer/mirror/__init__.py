"""`--mirror`: a copy of the run in an fsspec store, and reading checkpoints from one.

See docs/reference/mirror.md.
"""
