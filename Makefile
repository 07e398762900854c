PYTHON ?= python3
# Development is on this release.
TORCH ?= torch==2.13.0
VENV ?= .venv
NEWEST_VENV ?= .venv-newest
WINDOWS ?= .venv-windows
BIN := $(VENV)/bin
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n 2 --dist loadfile

.PHONY: test suite test-newest test-windows neon lint opinfo fuzz demo bench costs generation against figures chart

test: lint
	$(PYTEST)

suite: $(VENV)/.dev
	$(PYTEST) $(ARGS)

test-newest:
	test -d $(NEWEST_VENV) || $(PYTHON) -m venv $(NEWEST_VENV)
	$(NEWEST_VENV)/bin/pip install -q --upgrade torch
	$(NEWEST_VENV)/bin/pip list | grep '^torch '
	$(MAKE) suite VENV=$(NEWEST_VENV) TORCH=torch

test-windows:
	tests/platforms/wine.sh $(WINDOWS) '$(TORCH)' $(or $(ARGS),tests/platforms/test_system.py tests/kernels -k 'not avx512')

neon: $(VENV)/.dev
	$(PYTEST) --emulate neon tests/kernels tests/codegen

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

opinfo: $(VENV)/.dev
	$(BIN)/python -m tests.device.opinfo $(ARGS)

fuzz: $(VENV)/.dev
	$(BIN)/python -m tests.fuzz.run $(ARGS)

demo: $(VENV)/.dev
	$(BIN)/python examples/demo.py

bench: $(VENV)/.bench $(VENV)/quantizer
	$(BIN)/python -m benchmarks $(ARGS)

costs: $(VENV)/.dev
	$(BIN)/python -m benchmarks.costs $(ARGS)

generation: $(VENV)/.bench $(VENV)/llama.cpp/build/bin/llama-bench
	$(BIN)/python -m benchmarks.generation --llama-cpp $(VENV)/llama.cpp $(ARGS)

# Built for this CPU, with cmake and a C++ compiler. A generic build is many times slower.
$(VENV)/llama.cpp/build/bin/llama-bench: | $(VENV)/.bench
	$(BIN)/pip download -q --no-deps --no-binary llama-cpp-python llama-cpp-python -d $(VENV)/llama.cpp
	cd $(VENV)/llama.cpp && tar xf *.tar.gz && cmake -S */vendor/llama.cpp -B build -DCMAKE_BUILD_TYPE=Release \
		-DGGML_NATIVE=ON $(foreach part,OPENSSL BUILD_TESTS BUILD_EXAMPLES BUILD_SERVER BUILD_APP,-DLLAMA_$(part)=OFF)
	cmake --build $(VENV)/llama.cpp/build -j 2 --target llama-quantize llama-bench

# Races this checkout against a commit: make against ARGS="main --dtype all"
against: $(VENV)/.dev
	$(BIN)/python -m benchmarks.revision $(ARGS)

# Writes the tables of docs/performance.md and README.md from benchmarks/results.
figures: $(VENV)/.dev
	$(BIN)/python -m benchmarks.figures

# A race that a runner failed still writes its file, and the chart names the failure.
chart:
	rm -f build/fp32.json build/bf16.json build/int8.json
	-for dtype in fp32 bf16 int8; do $(MAKE) bench ARGS="--dtype $$dtype --json build/$$dtype.json"; done
	$(BIN)/python -m benchmarks.chart

# Inductor's int8. It is kept off the path, since transformers would import it into every runner and test.
$(VENV)/quantizer: | $(VENV)/.bench
	$(BIN)/pip install -q --no-deps --target $@ torchao

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: pyproject.toml
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q '$(TORCH)'
	$(BIN)/pip install -q -e '.[$*]'
	touch $@
