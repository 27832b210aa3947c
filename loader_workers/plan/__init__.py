"""Which examples make which batch: plans, samplers and seeds."""
