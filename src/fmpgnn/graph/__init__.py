"""Validation, normalisation, the sparse product and the cache."""
