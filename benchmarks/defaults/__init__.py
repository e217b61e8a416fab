"""Accuracy with no tuning: our layers at their defaults, in PyG's standard scripts, beside PyG's layers."""
