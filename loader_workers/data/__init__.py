"""Readers for training data: text, token files, tables, images and arrays."""
