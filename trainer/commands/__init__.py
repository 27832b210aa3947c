"""The commands that use a run, apart from training it from the command line."""
