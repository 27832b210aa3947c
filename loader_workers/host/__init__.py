"""A loader host: a server to ranks on other machines, and a client of its own loaders."""
