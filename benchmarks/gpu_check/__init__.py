"""`make gpu-check`: the promises that only a GPU can break, checked on one."""
