PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal

.PHONY: train test test-slow lint

train: .venv/requirements.txt
	$(BIN)/python algorithms/dac_ppo.py --env-id InvertedPendulum-v5 --total-timesteps 1e5

test: .venv/requirements-dev.txt
	$(PYTEST) -m "not slow"

test-slow: .venv/requirements-dev.txt
	$(PYTEST) -m slow

lint: .venv/requirements-dev.txt
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

# The copy records what is installed.
.venv/%.txt: %.txt requirements.txt | $(BIN)/python
	$(BIN)/python -m pip install -r $<
	cp $< $@
