"""Options, and reading them from flags, the environment and YAML files."""
