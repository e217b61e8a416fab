"""Three suites: speed, accuracy at the defaults, and accuracy when tuned. Each fills a page of the docs."""
