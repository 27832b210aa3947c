"""How a `DataLoader` gets back to a place in an `IterableDataset`, and proves that it is the same."""
