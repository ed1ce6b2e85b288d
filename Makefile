# The first Python that the pins are tested on. Override it with `make PYTHON=...`.
PYTHON ?= $(shell for p in python3 python3.12 python3.11; do \
	$$p -c 'import sys; sys.exit(sys.version_info[:2] not in [(3, 11), (3, 12)])' 2>/dev/null \
	&& echo $$p && break; done)
BIN := .venv/bin
READY := .venv/.installed

.PHONY: demo install test lint bench sudoku planning gpu-wheels gpu-check

demo: $(READY)
	$(BIN)/python main.py mode=train training.time_budget=200
	$(BIN)/python main.py mode=sample

install: $(READY)

test: $(READY)
	$(BIN)/python -m pytest -q -n 2

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.scaling

# Each reproduces a published finding. STEP= names another target of the example's Makefile.
sudoku planning: $(READY)
	PATH="$(abspath $(BIN)):$$PATH" $(MAKE) -C examples/$@ $(STEP)

gpu-wheels: $(READY)
	$(BIN)/python -m benchmarks.gpu_check.wheels

# It needs no network. Unless PYTHON is given, it takes .venv if that is set up, and otherwise python3.
OWN_PYTHON := $(if $(wildcard $(READY)),$(BIN)/python,python3)
GPU_PYTHON := $(if $(filter file,$(origin PYTHON)),$(OWN_PYTHON),$(PYTHON))
WHEELS := $(wildcard wheels/*.whl)
CARRIED := $(if $(and $(WHEELS),$(filter-out $(BIN)/python,$(GPU_PYTHON))),build/gpu-packages)

gpu-check: $(CARRIED)
	$(if $(CARRIED),PYTHONPATH=$(CARRIED)$${PYTHONPATH:+:$$PYTHONPATH} )$(GPU_PYTHON) -m benchmarks.gpu_check $(STAGES)

build/gpu-packages: $(WHEELS)
	rm -rf $@
	$(GPU_PYTHON) -m pip install --quiet --no-index --no-deps --target $@ $(WHEELS)

$(READY): requirements.txt pyproject.toml
	@test -n "$(PYTHON)" || { echo "bd3lm needs Python 3.11 or 3.12: set PYTHON=..."; exit 1; }
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -r requirements.txt
	$(BIN)/python -m pip install --quiet --no-deps --editable .
	touch $@
