"""Datasets, training and the command line."""
