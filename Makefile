# `make demo` and `make test` do all of their own set-up, in .venv.
PYTHON ?= $(shell cat .python-version)
BIN := .venv/bin
# Files start in the order that tests/conftest.py sets. Many tests wait on servers, so three processes suit two cores.
PYTEST_FLAGS ?= --numprocesses 3 --dist loadfile --no-loadscope-reorder

# Tests start hundreds of processes, and each would otherwise compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint clean

demo: .venv/.installed
	$(BIN)/celltide demo

test: .venv/.installed-dev
	@scripts/prerequisites check
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest $(PYTEST_FLAGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

clean:
	scripts/services stop
	rm -rf .venv .uv .services .hypothesis .mypy_cache .pytest_cache .ruff_cache dist

# uv finds the Python that .python-version names, or downloads it.
UV := $(or $(shell command -v uv),.uv/bin/uv)

# Run outside the checkout, where a version manager would ask for that Python before it is installed.
.uv/bin/uv:
	cd / && python3 -m venv "$(CURDIR)/.uv"
	.uv/bin/python -m pip install --quiet uv

# Trust the certificates that the operating system trusts, as pip does.
export UV_SYSTEM_CERTS ?= 1

$(BIN)/python: | $(UV)
	$(UV) venv --quiet --clear --python $(PYTHON) .venv

INSTALL := $(UV) pip install --quiet --compile-bytecode --python $(BIN)/python --editable

.venv/.installed: pyproject.toml | $(BIN)/python
	$(INSTALL) .
	@touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/python
	$(INSTALL) '.[dev]'
	@touch $@ .venv/.installed
