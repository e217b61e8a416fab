"""Accuracy after a search for settings, beside a GCN with the same search and beside published scores."""
