"""The layers: parameters and PyG conventions."""
