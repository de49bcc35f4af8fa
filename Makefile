# Each target sets up what it needs in $(VENV). TORCH and VLLM pick the releases to develop against.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.14.1 torchvision==0.29.1
VLLM ?= 0.36.0
VLLM_RELEASES ?= 0.33.0 0.34.0 0.35.0 0.36.0
PYTEST_ARGS ?=
BENCH_ARGS ?=

BIN := $(VENV)/bin
WITH_VLLM := $(VENV)-vllm-$(VLLM)
PYTEST := $(BIN)/python -m pytest

.PHONY: demo demo-triton test test-quick test-gpu test-vllm test-jits manual matrix stacks idle-packages lint bench bench-speedups bench-stores bench-jits bench-vllm bench-quick

demo: $(VENV)/.demo
	@$(BIN)/python -m scripts.demo

demo-triton: $(VENV)/.demo
	@$(BIN)/python -m scripts.demo --null-gpu

test: $(VENV)/.test
	$(PYTEST) -n auto --maxprocesses 4 --dist worksteal $(PYTEST_ARGS)

test-quick: $(VENV)/.test
	$(PYTEST) -m "not compiles" $(PYTEST_ARGS)

test-gpu: $(VENV)/.test
	$(PYTEST) -m gpu --require gpu -n 4 $(PYTEST_ARGS)

test-vllm: $(WITH_VLLM)/.vllm
	$(WITH_VLLM)/bin/python -m pytest tests/vllm --require vllm $(PYTEST_ARGS)

test-jits: $(VENV)-jits/.jits
	$(VENV)-jits/bin/python -m pytest tests/jits --require jits --require nvcc $(PYTEST_ARGS)

manual: $(VENV)/.test
	@$(BIN)/python -m scripts.manual_output

matrix: $(VENV)/.test
	@$(BIN)/python -m scripts.version_matrix --publish

bench-jits: $(VENV)-jits/.jits
	@$(VENV)-jits/bin/python -m scripts.jits --publish $(BENCH_ARGS)

# These packages stay out of $(VENV), where transformers would import them in every benchmark.
stacks: $(WITH_VLLM)/.vllm
	$(WITH_VLLM)/bin/python -m pip install --quiet --editable ".[stacks]"
	@$(WITH_VLLM)/bin/python -m scripts.stacks --publish

idle-packages: $(WITH_VLLM)/.vllm
	$(WITH_VLLM)/bin/python -m pip install --quiet --editable ".[idle-packages]"
	@$(WITH_VLLM)/bin/python -m scripts.idle_packages --publish

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

# After an interruption, each of these two goes on from its file of results.
bench-speedups: $(VENV)/.bench
	@$(BIN)/python -m scripts.bench.speedups --publish --results $(VENV)/speedups.json
	@rm $(VENV)/speedups.json

bench: $(VENV)/.bench $(WITH_VLLM)/.vllm
	@$(BIN)/python -m scripts.bench --publish --results $(VENV)/bench.json \
		--vllm-python $(WITH_VLLM)/bin/python $(BENCH_ARGS)
	@rm $(VENV)/bench.json

bench-vllm: $(VLLM_RELEASES:%=$(VENV)-vllm-%/.vllm)
	@$(BIN)/python -m scripts.bench.vllm_releases --publish $(^:%/.vllm=%/bin/python)

bench-stores: $(VENV)/.bench
	@$(BIN)/python -m scripts.store_benchmark folder
	@if command -v minio >/dev/null; then $(BIN)/python -m scripts.store_benchmark bucket; fi

bench-quick: $(VENV)/.bench
	@$(BIN)/python -m scripts.bench --quick $(BENCH_ARGS)

$(VENV)/.torch:
	@echo "Installing $(TORCH) into $(VENV). This takes a few minutes and several GB, once."
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install $(TORCH)
	@touch $@

$(VENV)-vllm-%/.vllm: scripts/stacks/vllm_environment.py $(VENV)/.test
	$(BIN)/python -m scripts.stacks.vllm_environment $(@D) $*
	@touch $@

$(VENV)-jits/.jits: scripts/jits/jit_environment.py $(VENV)/.test
	$(BIN)/python -m scripts.jits.jit_environment $(@D)
	@touch $@

$(VENV)/.demo $(VENV)/.bench $(VENV)/.test $(VENV)/.lint: $(VENV)/.%: pyproject.toml $(VENV)/.torch
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	@touch $@
