"""Functions of a graph operator."""
