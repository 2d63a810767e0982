PYTHON ?= python3
VENV ?= .venv
# A requirement such as torch==2.11.0, to test another release in another VENV.
TORCH ?= torch
PYTEST_ARGS ?= -n 2 --dist worksteal
MODEL ?= openai-community/gpt2

BIN := $(VENV)/bin
HAS_FP8 := from torch import cuda; exit(not (cuda.is_available() and cuda.get_device_capability() >= (8, 9)))

.PHONY: demo test lint bench

demo: $(VENV)/.installed
	$(BIN)/fx-quant report $(MODEL) --prompt "The best way to make a program faster is"
	@if $(BIN)/python -c "$(HAS_FP8)"; then $(BIN)/fx-quant bench $(MODEL); fi

test: $(VENV)/.installed
	$(BIN)/python -m pytest $(PYTEST_ARGS)

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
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
