"""Starts the candidates of a benchmark, measures them in turn, and prints the comparison."""
