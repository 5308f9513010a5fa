# Each target sets up what it needs in .venv, so a fresh machine needs only Python 3.11 or later and make.
PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo test lint check-gpu

demo: .venv/installed
	$(BIN)/anfold demo

test: .venv/installed-dev
	$(BIN)/python -m pytest -n 2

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
