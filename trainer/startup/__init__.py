"""From a command line to a live run: options, the checkpoint to start from, and the components."""
