"""How a loader reads an `IterableDataset`: as partitions, each of which it can open again at any batch."""
