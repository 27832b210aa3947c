"""What people see: the console, metrics, sinks, the status file and the diagnosis."""
