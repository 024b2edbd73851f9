PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OLDEST := $(VENV)/oldest-lightning
# Few of the installed modules are ever imported, so Python compiles them on first use, and keeps the result.
PIP := $(BIN)/python -m pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q

.PHONY: demo gpu test test-oldest lint standin

demo: $(VENV)/.speech
	$(BIN)/python -m examples.speech.demo

test: $(VENV)/.dev
	$(PYTEST) --numprocesses auto --maxprocesses 4 --dist worksteal

# What depends on Lightning's private API, with its oldest supported release in front of the installed one.
test-oldest: $(OLDEST)/.installed
	PYTHONPATH=$(abspath $(OLDEST)) $(PYTEST) tests/compat/test_private_api.py tests/callbacks/test_namespaces.py

# The device that tests/device runs on without a GPU. Those tests compile it themselves if this has not.
standin: $(VENV)/.dev
	$(BIN)/python -m tests.device.build

# On a machine with a GPU: the device tests, and then the table of overhead, whether or not they pass.
# The warm-up covers the first snapshots, which pin their host memory.
gpu: $(VENV)/.dev
	mkdir -p build && rm -f build/overhead-gpu.csv
	$(PYTEST) tests/device -k cuda; status=$$?; \
	$(BIN)/python -m benchmarks.overhead --quick --accelerator cuda --warm-up 200 --steps 500 \
		--results build/overhead-gpu.csv && exit $$status

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.speech $(VENV)/.dev: $(VENV)/.%: pyproject.toml .ci/constraints.txt | $(BIN)/python
	$(PIP) --constraint .ci/constraints.txt --editable '.[$*]'
	touch $@

$(OLDEST)/.installed: .ci/oldest.txt | $(VENV)/.dev
	rm -rf $(OLDEST)
	$(PIP) --constraint .ci/oldest.txt --no-deps --target $(OLDEST) lightning pytorch-lightning
	touch $@
