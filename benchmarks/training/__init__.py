"""The trainer's overhead on the CPU: a step, a checkpoint, and start-up on a large data set."""
