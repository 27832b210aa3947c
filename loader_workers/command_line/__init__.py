"""Reads options from flags, the environment and YAML, and finds a job, for ranks and loader hosts."""
