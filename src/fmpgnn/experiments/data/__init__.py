"""Graphs to train on: benchmarks, and users' own tables and arrays."""
