"""What can be done with a run beside training it from the command line."""
