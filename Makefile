PYTHON ?= python3
BIN := .venv/bin
# Collecting the other files would import every library that they test.
GPU_TESTS = -m gpu $(shell grep -rlF mark.gpu tests --include='test_*.py')

.PHONY: run test quick lint docs bench gpu-check

run: .venv/installed
	$(BIN)/lockstep train digits --nproc 2

# The GPU tests get a process of their own: one that has started CUDA can no longer fork ranks.
# Without a GPU they run on the null runtime, up to their comparisons of values.
test: .venv/installed-dev
	$(BIN)/python -m compileall -q src
	CUDA_VISIBLE_DEVICES= $(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder
	@if nvidia-smi -L >/dev/null 2>&1; then $(BIN)/pytest $(GPU_TESTS); \
	else $(BIN)/python -m tests.null_cuda --if-available $(BIN)/pytest -n 2 --dist worksteal $(GPU_TESTS); fi

quick: .venv/installed-dev
	CUDA_VISIBLE_DEVICES= $(BIN)/pytest -q -n 2 --dist loadfile @tests/quick.txt

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: .venv/installed
	$(BIN)/python docs/config_table.py

bench: .venv/installed-bench
	$(BIN)/python -m benchmarks $(ARGS)

# It installs nothing, so that it works without a network: it uses .venv if there is one, and else $(PYTHON) as it is.
gpu-check:
	PYTHONPATH=$(CURDIR)/src $(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m benchmarks.gpu_check $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

# pip would compile every file on one core, the libraries' own tests too. Some packages ship files that do not compile.
.venv/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[$*]'
	$(BIN)/python -W ignore -m compileall -qq -j 0 -x '/tests?/' .venv/lib || true
	touch $@
