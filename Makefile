PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint .ci/constraints.txt --editable

.PHONY: demo test lint

demo: $(VENV)/.speech
	$(BIN)/python -m examples.speech.demo

test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q --numprocesses auto --maxprocesses 4

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.speech $(VENV)/.dev: $(VENV)/.%: pyproject.toml .ci/constraints.txt | $(BIN)/python
	$(INSTALL) '.[$*]'
	touch $@
