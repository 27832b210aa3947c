"""The model's own state: its weights, buffers, training flags and weight average."""
