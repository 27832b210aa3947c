"""From a stream's plan to this rank's micro-batches on its device."""
