"""Throughput of `BatchQueue`, compared with DataLoader and other data loaders."""
