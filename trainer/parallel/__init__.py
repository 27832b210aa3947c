"""How gradients are reduced over ranks: one `Parallelism` for each `--parallel` mode."""
