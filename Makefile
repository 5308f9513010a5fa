# Each target sets up what it needs in .venv, so a fresh machine needs only Python 3.11 or later and make.
PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo test test-newest lint check-gpu

demo: .venv/installed
	$(BIN)/anfold demo

test: .venv/installed-dev
	$(BIN)/python -m pytest -n 2

# The tests that depend most on the interpreter, on the newest CPython of conda-forge. This target needs micromamba.
NEWEST := build/newest-python
INTERPRETER_TESTS := tests/autograd/test_backward.py tests/core/support/test_references.py \
	$(addprefix tests/core/tracing/test_,gradients.py interrupts.py replay.py resources.py state.py)

test-newest: $(NEWEST)/installed
	$(NEWEST)/bin/python -m pytest -n 2 $(INTERPRETER_TESTS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check-gpu: .venv/installed-dev
	$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[cuda]"
	$(BIN)/python tests/check_gpu.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	@touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --disable-pip-version-check --editable ".[dev]"
	@touch $@ .venv/installed

$(NEWEST)/installed: pyproject.toml
	micromamba create --yes --quiet --prefix $(CURDIR)/$(NEWEST) --channel conda-forge python pip
	$(NEWEST)/bin/pip install --quiet --disable-pip-version-check --editable . pytest pytest-xdist
	@touch $@
