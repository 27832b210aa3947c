"""Stoker compared with other tools, on the same work in one run. See docs/reference/performance.md."""
