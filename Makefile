PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# CI passes WERROR=true.
WERROR ?= false
SOURCES := pyproject.toml meson.build config.toml $(shell find profd clients systemd -type f -not -name '*.pyc')
INSTALL := $(BIN)/pip install --quiet --config-settings=setup-args=-Dwerror=$(WERROR)

.PHONY: help demo test test-slow test-gpu lint bench soak clean

help:  ## Show this list
	@sed -n 's/^\([a-z-]*\):.*## \(.*\)/\1\t\2/p' Makefile | expand -t 12

demo: $(VENV)/.installed  ## Record an example and say where its trace is
	$(BIN)/profctl run -o demo.json.gz -- $(BIN)/python examples/pipeline.py

test: $(VENV)/.dev  ## Run the tests
	$(BIN)/pytest -n 3

test-slow: $(VENV)/.dev  ## Run the long tests
	$(BIN)/pytest -m slow

test-gpu: $(VENV)/.dev  ## Compare profd with nvidia-smi on a real GPU
	$(BIN)/pytest -m gpu

lint: $(VENV)/.dev  ## Run ruff, mypy and import-linter
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev  ## Measure profd beside its peers; ONLY=ranges picks one part
	$(BIN)/python -m benchmarks.run $(ONLY)

soak: $(VENV)/.dev  ## Run 30 minutes of mixed load with faults; fails if the daemon grows
	$(BIN)/python -m benchmarks.soak

clean:  ## Remove what make made
	rm -rf $(VENV) demo.json.gz

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet 'pip>=23.1'

$(VENV)/.installed: $(SOURCES) | $(BIN)/pip
	$(INSTALL) .
	touch $@

$(VENV)/.dev: $(SOURCES) | $(BIN)/pip
	$(INSTALL) '.[dev]'
	touch $@ $(VENV)/.installed
