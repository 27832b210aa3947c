"""How ranks take a stream with no length.

Each partition is read for one rank, in order, so no loader has to read what another has read. The ranks tell
each other what has arrived, agree on the steps, and pass on the few batches that land on another rank.
"""
