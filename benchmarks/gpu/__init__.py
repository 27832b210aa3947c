"""The trainer compared with plain PyTorch loops on one GPU."""
