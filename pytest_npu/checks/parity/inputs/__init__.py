"""Samples to run: generated from the graph, or read from a user's data."""
