PYTHON ?= python3
# Development is on this release. `make test TORCH=torch` takes the newest.
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: test lint opinfo demo bench

test: lint
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n 2 --dist loadfile

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

opinfo: $(VENV)/.dev
	$(BIN)/python -m tests.device.opinfo $(ARGS)

demo: $(VENV)/.dev
	$(BIN)/python examples/demo.py

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: pyproject.toml
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q '$(TORCH)'
	$(BIN)/pip install -q -e '.[$*]'
	touch $@
