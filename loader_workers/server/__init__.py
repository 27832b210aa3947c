"""The producer's end: building and collating batches, loader processes, and their supervisor."""
