PYTHON ?= python3
VENV ?= .venv
# A requirement such as torch==2.11.0, to test another release in another VENV.
TORCH ?= torch
PYTEST_ARGS ?= -n 2 --dist worksteal

BIN := $(VENV)/bin

.PHONY: demo test lint bench

demo: $(VENV)/.installed
	$(BIN)/python examples/demo.py

test: $(VENV)/.installed
	$(BIN)/python -m pytest $(PYTEST_ARGS)

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p fx_quant

bench: $(VENV)/.installed
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable ".[bench]"
	$(BIN)/python -m benchmarks

# uv, because pip takes minutes over torch's several gigabytes.
$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable ".[dev]" "$(TORCH)"
	touch $@
