"""The reader of a rank's batches, which training, evaluation and `BatchQueue` all use.

`IndexedReader` is for a data set with a length, and `PartitionedReader` is for a stream with none.
"""
