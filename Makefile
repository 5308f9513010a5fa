# Each target sets up what it needs in .venv, so a fresh machine needs only Python 3.11 or later and make.
PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo test test-newest test-arm lint check-gpu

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

# The tests of generated code, on Debian's Python for aarch64 in an emulator. This target needs Debian's qemu-user and
# mmdebstrap, and takes about a quarter of an hour.
ARM := build/arm
ARM_TESTS := tests/core/compiler/test_programs.py tests/core/loops \
	$(addprefix tests/core/ops/test_values.py::test_,each_dtype elementwise_on_every_pair_of_special_values) \
	$(addprefix tests/core/backends/test_,elements.py products.py scatters.py sort.py transposes.py)

test-arm: $(ARM)/installed
	PYTHONPATH=src:$(ARM)/packages qemu-aarch64 -cpu cortex-a72 -L $(ARM)/root $(ARM)/root/usr/bin/python3 \
		-m pytest -p no:cacheprovider $(ARM_TESTS)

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

$(ARM)/installed: pyproject.toml | $(BIN)/pip
	rm -rf $(ARM) && mkdir -p $(ARM)
	mmdebstrap --quiet --variant=extract --architectures=arm64 --include=python3,libstdc++6 bookworm $(ARM)/root
	$(BIN)/pip install --quiet --disable-pip-version-check --target $(ARM)/packages --python-version 3.11 \
		--only-binary :all: $(foreach glibc,2014 _2_27 _2_28 _2_34,--platform manylinux$(glibc)_aarch64) . pytest
	@touch $@
