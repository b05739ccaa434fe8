PYTHON ?= python3
VENV ?= .venv
# XLA's GPU compiler has an environment of its own, since its JAX needs Python 3.12.
CUDA_PYTHON ?= python3.12
CUDA_VENV ?= .venv-cuda
BIN := $(VENV)/bin
# Byte-compiling every installed module takes minutes, so each is compiled and kept when first imported.
INSTALL := $(BIN)/pip install --quiet --no-compile --editable
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-compiled lint bench

demo: $(VENV)/.library
	$(BIN)/jaxlora demo

test: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

test-compiled: $(CUDA_VENV)/.installed
	$(CUDA_VENV)/bin/pytest -m compiled tests/test_compiled*.py $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev
	$(BIN)/python -m bench $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.library: pyproject.toml | $(BIN)/python
	$(INSTALL) .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(INSTALL) '.[dev]'
	touch $@ $(VENV)/.library

$(CUDA_VENV)/.installed: pyproject.toml
	$(CUDA_PYTHON) -m venv $(CUDA_VENV)
	$(CUDA_VENV)/bin/pip install --quiet --no-compile --editable . 'jax[cuda13]==0.11.2' pytest
	touch $@
