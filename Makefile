PYTHON ?= python$(shell cat .python-version)
# The release that the project is tested with.
TORCH ?= torch==2.15.0
BIN = .venv/bin

.PHONY: demo triton test lint docs site speed defaults tuned scoreboard reach tables peptides trees

demo: .venv/installed
	$(BIN)/fmpgnn demo

test: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/installed
	$(BIN)/python docs/make_reference.py
	$(BIN)/python docs/make_figures.py
	$(BIN)/python docs/run_tutorials.py
	$(BIN)/python -m benchmarks.speed.report
	$(BIN)/python -m benchmarks.defaults.report
	$(BIN)/python -m benchmarks.defaults.reach.report
	$(BIN)/python -m benchmarks.defaults.tables.report
	$(BIN)/python -m benchmarks.tuned.report

site: .venv/installed
	$(BIN)/pip install --quiet --editable ".[site]"
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning --nitpicky --conf-dir docs . build/site
	cp build/site/README.html build/site/index.html

speed: .venv/installed
	$(BIN)/python -m benchmarks.speed.run $(FLAGS)

defaults: scoreboard reach tables

tuned: .venv/installed
	$(BIN)/python -m benchmarks.tuned.run $(FLAGS)

scoreboard: .venv/installed
	$(BIN)/python -m benchmarks.defaults.run --final $(FLAGS)

reach: .venv/installed
	$(BIN)/python -m benchmarks.defaults.reach.suite
	$(BIN)/python -m benchmarks.defaults.reach.memory

tables: trees
	$(BIN)/python -m benchmarks.defaults.tables.suite
	$(BIN)/python -m benchmarks.defaults.tables.saved

peptides: trees
	$(BIN)/python -m benchmarks.tuned.peptides $(FLAGS)

trees: .venv/installed
	$(BIN)/pip install --quiet --editable ".[benchmarks]"

# Large, and needed only to test that back end.
triton: .venv/installed
	$(BIN)/pip install --quiet --editable ".[triton]"

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[test,lint]"
	touch $@
