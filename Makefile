PYTHON ?= python3
VENV ?= .venv
# Requirements such as torch==2.11.0, to test other releases in another VENV.
TORCH ?= torch
TRANSFORMERS ?= transformers
PYTEST_ARGS ?= -n 2 --dist worksteal
MODEL ?= openai-community/gpt2

BIN := $(VENV)/bin
SLOW := slow or pretrained
HAS_FP8 := from torch import cuda; exit(not (cuda.is_available() and cuda.get_device_capability() >= (8, 9)))

# import-linter sees no circle between a package and one of its own modules.
NO_CIRCLES := import graphlib, grimp; graph = grimp.build_graph('fx_quant', cache_dir=None); \
	graphlib.TopologicalSorter({m: graph.find_modules_directly_imported_by(m) for m in graph.modules}).prepare()

.PHONY: demo test test-slow lint bench

demo: $(VENV)/.installed-demo
	$(BIN)/fx-quant report $(MODEL) --prompt "The best way to make a program faster is"
	@if $(BIN)/python -c "$(HAS_FP8)"; then $(BIN)/fx-quant bench $(MODEL); fi

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -m "not ($(SLOW))" $(PYTEST_ARGS)

test-slow: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -m "$(SLOW)" $(PYTEST_ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/python -c "$(NO_CIRCLES)"
	$(BIN)/mypy -p fx_quant

bench: $(VENV)/.installed-dev $(VENV)/.installed-bench
	$(BIN)/python -m benchmarks

# One stamp for each extra, so that a target installs only what it needs.
$(VENV)/.installed-%: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable ".[$*]" "$(TORCH)" "$(TRANSFORMERS)"
	@touch $@

# uv, because pip takes minutes over torch's several gigabytes.
$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv
