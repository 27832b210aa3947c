"""What both ends share: messages, nests, shared memory, addresses and keys."""
