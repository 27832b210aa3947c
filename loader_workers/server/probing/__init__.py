"""Reading that comes before training, and must leave no trace: probes of streams, and known batches."""
