"""One model's search on one graph. No choice in here reads a test label."""

import json
import time
from pathlib import Path

import fmpgnn
from benchmarks import runs
from benchmarks.pages import read
from benchmarks.tuned.declaration import SEARCHES
from fmpgnn.experiments import tune
from fmpgnn.experiments.storage import results
from fmpgnn.migrations.formats import FORMAT

RESULTS = Path(__file__).parent / "results"
TRIALS = RESULTS / "trials.csv"
PRESETS = Path(fmpgnn.__file__).parent / "experiments" / "presets"
EARLIER = "earlier preset"


def trials_of(name):
    rows = read(TRIALS) if TRIALS.exists() else []
    return [row for row in rows if row["preset"] == name]


def winner(name):
    """The trial that validates best. In a tie, the first."""
    return max(trials_of(name), key=lambda row: float(row["val"]))


def search(task, own):
    """Run the trials that are missing, and make the winner the shipped preset."""
    declared, name = SEARCHES[task], f"{own['model']}_{task}"
    path = PRESETS / f"{name}.json"
    candidates = {EARLIER: json.loads(path.read_bytes())["settings"]} if path.exists() else {}
    if runs.is_done(TRIALS, preset=name, trial=0):
        candidates = {}  # The file may be this search's own by now.
    candidates |= {number: declared.start | own | draw for number, draw in enumerate(declared.draws())}
    for trial, settings in candidates.items():
        if not runs.is_done(TRIALS, preset=name, trial=trial):
            runs.record(TRIALS, {"preset": name, "trial": trial} | _validated(settings, declared.runs))
    best = winner(name)
    if best["trial"] != EARLIER:
        preset = {"format": FORMAT, "settings": json.loads(best["settings"]), "val_mean": float(best["val"])}
        budget = {"trials": declared.trials, "runs": declared.runs, "searched": list(declared.space)}
        path.write_bytes(results.encoded(preset | budget))


def _validated(settings, count):
    start = time.perf_counter()
    preset = tune(trials=1, runs=count, search=[], progress=False, **settings)
    seconds = round(time.perf_counter() - start)
    return {
        "val": round(preset["val_mean"], 3),
        "seconds": seconds,
        "settings": json.dumps(preset["settings"]),
    }
