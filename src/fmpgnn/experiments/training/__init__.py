"""From settings and a graph to trained models: the loop, repeated runs, and searches."""
