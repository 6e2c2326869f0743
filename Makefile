PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
CXX_FILES = $(shell find include examples tests -name '*.h' -o -name '*.cc' -o -name '*.cuh' -o -name '*.cu')

.PHONY: demo test test-all test-torch lint format wheel

demo: $(VENV)/.installed
	$(BIN)/jit-kernel demo

test: lint
	$(BIN)/python -m pytest -n auto --maxprocesses 8

test-all: lint
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --slow

# The same on another torch, in an environment of its own: make test-torch TORCH=2.10.0 [PYTHON=python3.10]
TORCH_VENV ?= .venv-torch-$(TORCH)
test-torch:
	$(if $(TORCH),,$(error Name a version, as in make test-torch TORCH=2.10.0))
	$(PYTHON) -m venv $(TORCH_VENV)
	$(TORCH_VENV)/bin/python -m pip install -q 'torch==$(TORCH)' -e '.[dev,cccl,cccl-cu12]'
	touch $(TORCH_VENV)/.installed $(TORCH_VENV)/.installed-dev
	$(MAKE) test VENV=$(TORCH_VENV)

wheel:
	$(PYTHON) tools/wheel.py

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: $(VENV)/.installed-dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	@$(BIN)/clang-format -i $(CXX_FILES)

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python tools/install.py
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/python -m pip install -q -e '.[dev]'
	touch $@
