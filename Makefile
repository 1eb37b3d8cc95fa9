PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TORCH ?= torch==2.13.0
# CI passes WERROR=true.
WERROR ?= false
SOURCES := pyproject.toml meson.build config.toml $(shell find profd clients systemd -type f -not -name '*.pyc')
INSTALL := $(BIN)/pip install --quiet --config-settings=setup-args=-Dwerror=$(WERROR)
BPF := profd/sources/stacks/sampler.bpf
UPLOT := 1.6.32
ZIGLANG := ziglang==0.17.1
ZIG := .venv-bpf/bin/python -m ziglang
# From the source's folder and with no path in it, so that the object is the same everywhere.
COMPILE_BPF = cd $(dir $(BPF)) && $(CURDIR)/$(ZIG) cc -target bpfel-freestanding -mcpu=v3 -O2 -g \
	-Wall -Wextra -Werror -fdebug-compilation-dir=. -fno-ident -fno-unwind-tables \
	-fno-asynchronous-unwind-tables -c $(notdir $(BPF)).c -o

.PHONY: help demo test test-unit test-long test-slow test-torch-cuda test-torch-oldest test-sim sim-traces scorecard test-gpu gpu-kit lint bpf check-bpf wheels uplot bench bench-sim soak clean

help:  ## Show this list
	@sed -n 's/^\([a-z-]*\):.*## \(.*\)/\1\t\2/p' Makefile | expand -t 17

demo: $(VENV)/.installed  ## Record an example and say where its trace is
	OPENBLAS_NUM_THREADS=1 $(BIN)/profctl run -o demo.json.gz -- $(BIN)/python examples/pipeline.py

test: $(VENV)/.dev  ## Run the tests of all three tiers, but for the longest
	$(BIN)/pytest -n 3 --dist loadgroup

test-unit: $(VENV)/.dev  ## Run the tests that start no process
	$(BIN)/pytest tests/unit

test-long: $(VENV)/.dev  ## Run the longest tests, as CI does
	$(BIN)/pytest -n 3 --dist loadgroup -m long

test-slow: $(VENV)/.dev  ## Run the tests that are too long for CI
	$(BIN)/pytest -m slow

test-torch-cuda: .venv-cuda/.dev  ## Run the PyTorch tests on its CUDA build, of 5 GB; needs no GPU
	.venv-cuda/bin/pytest -n 2 -m 'not sim' tests/system/pytorch tests/integration/client/test_nvtx.py

test-torch-oldest: .venv-oldest/.dev  ## Run the PyTorch tests on the oldest version; needs micromamba
	.venv-oldest/bin/pytest -n 2 tests/system/pytorch

# One test at a time, since a simulated rank that waits keeps a core busy.
test-sim: .venv-cuda/.dev  ## Run the CUDA build of PyTorch, and NCCL, on a simulated GPU
	.venv-cuda/bin/pytest -m sim

sim-traces: .venv-cuda/.dev  ## Record the simulator's traces in tests/data anew
	.venv-cuda/bin/python -m tests.simgpu.record

scorecard: $(VENV)/.scorecard .venv-cuda/.dev  ## Score advise on planted incidents; ONLY='sim_*' picks some
	set -f; $(BIN)/python -m tests.scorecard $(ONLY)

test-gpu: .venv-cuda/.dev  ## Check profd on this host's GPU; the report goes to build/gpu-report
	.venv-cuda/bin/python -m tests.gpu_kit.build build/gpu-kit-local
	.venv-cuda/bin/python build/gpu-kit-local build/gpu-report

# PYENV_VERSION is for pyenv, whose python3.X runs only if that version is selected.
KIT_PYTHON ?= 3.12
gpu-kit:  ## Build those checks for a GPU host with no network; KIT_PYTHON=3.12 is its Python
	PYENV_VERSION=$(KIT_PYTHON) python$(KIT_PYTHON) -m tests.gpu_kit.build build/gpu-kit

lint: $(VENV)/.dev  ## Run ruff, mypy and import-linter
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bpf: .venv-bpf/.installed  ## Rebuild the eBPF object, which is committed; downloads a compiler
	$(COMPILE_BPF) $(CURDIR)/$(BPF).o

check-bpf: .venv-bpf/.installed  ## Check that the eBPF object matches its source
	$(COMPILE_BPF) $(CURDIR)/.venv-bpf/rebuilt.o
	cmp .venv-bpf/rebuilt.o $(BPF).o

wheels: .venv-wheels/.installed  ## Build manylinux wheels for Python 3.10 to 3.14; needs micromamba
	.venv-wheels/bin/python tools/build_wheels.py

uplot:  ## Fetch the report's plotting library, which is committed; needs npm
	mkdir -p build && cd build && npm pack --silent uplot@$(UPLOT)
	tar -xzf build/uplot-$(UPLOT).tgz -C profd/analysis/report/uplot --transform 's|.*/||' \
		package/LICENSE package/dist/uPlot.iife.min.js package/dist/uPlot.min.css

bench: $(VENV)/.dev  ## Measure profd beside its peers; ONLY=ranges picks one part
	$(BIN)/python -m benchmarks.run $(ONLY)

bench-sim: .venv-cuda/.dev  ## Measure a training step on the simulated GPU
	.venv-cuda/bin/python -m benchmarks.run simulator

soak: $(VENV)/.dev  ## Run 30 minutes of mixed load with faults; fails if the daemon grows
	$(BIN)/python -m benchmarks.soak

clean:  ## Remove what make made
	rm -rf $(VENV) .venv-* demo.json.gz

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet 'pip>=23.1'

ifneq ($(VENV),.venv-cuda)
.venv-cuda/.dev: $(SOURCES)
	$(MAKE) VENV=.venv-cuda TORCH=torch==2.14.1 $@
endif

# PyPI has only CUDA builds, of several GB. Newer transformers refuses this PyTorch.
OLD_TORCH ?= 2.4.0
ifneq ($(VENV),.venv-oldest)
.venv-oldest/bin/pip:
	micromamba create -q -y -p $(CURDIR)/.venv-oldest -c conda-forge python=3.11 pip 'pytorch=$(OLD_TORCH)=cpu*'

.venv-oldest/.dev: $(SOURCES) | .venv-oldest/bin/pip
	$(MAKE) VENV=.venv-oldest TORCH=transformers==4.46.3 $@
endif

.venv-bpf/.installed:
	$(PYTHON) -m venv .venv-bpf
	.venv-bpf/bin/pip install --quiet $(ZIGLANG)
	touch $@

.venv-wheels/.installed:
	$(PYTHON) -m venv .venv-wheels
	.venv-wheels/bin/pip install --quiet $(ZIGLANG) auditwheel patchelf wheel
	touch $@

$(VENV)/.installed: $(SOURCES) | $(BIN)/pip
	$(INSTALL) .
	touch $@

$(VENV)/.dev: $(SOURCES) | $(BIN)/pip
	$(INSTALL) '.[dev]' $(TORCH)
	touch $@ $(VENV)/.installed

$(VENV)/.scorecard: $(VENV)/.dev
	$(INSTALL) '.[dev,scorecard]' $(TORCH)
	touch $@
