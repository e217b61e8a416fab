"""The default command on tables, beside gradient boosting and beside our own models on benchmarks."""
