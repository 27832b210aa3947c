"""`DataLoader`: torch's, on Stoker's loaders."""

from loader_workers.data_loader.loader import DataLoader, use_in_accelerate

__all__ = ["DataLoader", "use_in_accelerate"]
