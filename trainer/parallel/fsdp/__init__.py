"""`--parallel fsdp`. `mode.py` has the `Parallelism`. The rest makes ordinary code work under it."""
