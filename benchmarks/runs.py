"""A CSV file of finished runs, from which an interrupted benchmark goes on."""

import csv

from benchmarks.pages import read


def is_done(path, **run):
    """Whether a row has these values."""
    rows = read(path) if path.exists() else []
    return any(all(row[name] == str(value) for name, value in run.items()) for row in rows)


def record(path, row):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(row), lineterminator="\n")
        if file.tell() == 0:
            writer.writeheader()
        writer.writerow(row)
    print(", ".join(f"{name} {value}" for name, value in row.items()), flush=True)
