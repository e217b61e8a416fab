"""Time and memory, beside PyG's layers and the fastest plain torch."""
