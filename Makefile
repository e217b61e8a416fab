PYTHON ?= python$(shell cat .python-version)
# The release that the project is tested with.
TORCH ?= torch==2.15.0
BIN = .venv/bin

.PHONY: demo triton test lint docs site search results scoreboard benchmarks reach peptides tables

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
	$(BIN)/python benchmarks/report.py
	$(BIN)/python benchmarks/score_report.py
	PYTHONPATH=benchmarks $(BIN)/python -m reach.report
	PYTHONPATH=benchmarks $(BIN)/python -m tables.report

site: .venv/installed
	$(BIN)/pip install --quiet --editable ".[site]"
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning --nitpicky --conf-dir docs . build/site
	cp build/site/README.html build/site/index.html

search: .venv/installed
	$(BIN)/python benchmarks/search.py

results: .venv/installed
	$(BIN)/python benchmarks/reproduce.py

scoreboard: .venv/installed
	$(BIN)/python benchmarks/score.py --final

benchmarks: .venv/installed
	$(BIN)/python benchmarks/run.py

reach: .venv/installed
	PYTHONPATH=benchmarks $(BIN)/python -m reach.suite
	PYTHONPATH=benchmarks $(BIN)/python -m reach.memory

peptides: .venv/installed
	$(BIN)/pip install --quiet --editable ".[benchmarks]"
	PYTHONPATH=benchmarks $(BIN)/python -m reach.peptides $(FLAGS)

tables: .venv/installed
	$(BIN)/pip install --quiet --editable ".[benchmarks]"
	PYTHONPATH=benchmarks $(BIN)/python -m tables.suite
	PYTHONPATH=benchmarks $(BIN)/python -m tables.saved

# Large, and needed only to test that back end.
triton: .venv/installed
	$(BIN)/pip install --quiet --editable ".[triton]"

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[test,lint]"
	touch $@
