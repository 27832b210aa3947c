"""The `translation` recipe: its speed compared with OpenNMT-py, and the cost of a larger corpus."""
