"""Seeding, saving and restoring the random generators that data sets and models draw from."""
