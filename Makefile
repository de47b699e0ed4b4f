PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo demo-olmo test lint

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@

demo: setup
	$(BIN)/lumos-mi study --model pythia-160m --facts us_cities --out runs/demo --overwrite

demo-olmo: setup
	$(BIN)/lumos-mi study --model olmo2-1b-instruct --facts us_cities --out runs/demo-olmo --overwrite

test: setup
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadfile

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
