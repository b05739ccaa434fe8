PYTHON ?= python3
VENV ?= .venv
# XLA's GPU compiler has an environment of its own, since its JAX needs Python 3.12.
CUDA_PYTHON ?= python3.12
CUDA_VENV ?= .venv-cuda
BIN := $(VENV)/bin
# llama.cpp and Ollama, from conda-forge. The tests that need them are skipped without them, unless NEEDS_SERVERS is set.
SERVERS ?= $(CURDIR)/.venv-servers
# Byte-compiling every installed module takes minutes, so each is compiled and kept when first imported.
INSTALL := $(BIN)/pip install --quiet --no-compile --editable
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo servers test test-compiled lint bench

demo: $(VENV)/.library
	$(BIN)/jaxlora demo

test: $(VENV)/.dev
	PATH="$$PATH:$(SERVERS)/llama.cpp/bin:$(SERVERS)/ollama/bin" $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

# Each has a prefix of its own, since Ollama crashes if it finds llama.cpp's libggml.
servers:
	micromamba create --yes --quiet --prefix $(SERVERS)/llama.cpp --channel conda-forge 'llama.cpp>=9222 cpu*'
	micromamba create --yes --quiet --prefix $(SERVERS)/ollama --channel conda-forge 'ollama>=0.24 cpu*'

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
