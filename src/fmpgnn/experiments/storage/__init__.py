"""Result files and model files, and how outputs are written."""
