"""One step: gradient accumulation, precision, optimizers, schedules and weight averaging."""
