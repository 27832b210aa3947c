"""`--mirror`: a copy of the run in an fsspec store, and reading checkpoints from a URL.

See docs/reference/mirror.md.
"""
