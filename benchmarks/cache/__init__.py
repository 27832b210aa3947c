"""Data that is costly to prepare: `Cached`, `SharedList`, and slow examples."""
