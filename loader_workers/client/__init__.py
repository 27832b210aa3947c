"""The consumer's end: issuing permits, ordering answers, connections to loaders, and slots."""
