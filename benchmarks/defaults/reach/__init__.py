"""Tasks that no layer solves without reaching far. See ``docs/reach.md``."""
