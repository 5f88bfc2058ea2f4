MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
HTTP_PORT ?= 8000
GRPC_PORT ?= 50051
# One more than two cores, because many tests wait on timers.
JOBS ?= 3
PYTEST = OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=$(JOBS) --dist=loadfile --no-loadscope-reorder

.PHONY: help install run test test-slow test-gpu test-clients test-monitoring lint format stubs docs bench bench-mesh chaos soak simulate neighbours

help: ## List the tasks
	@grep -hE '^[a-z-]+:.*## ' $(MAKEFILE_LIST) | awk -F ':.*## ' '{printf "  %-14s %s\n", $$1, $$2}'

install: $(VENV)/.installed ## Install kvbaton and its development tools into .venv

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

run: install ## Start the mesh with MODEL, stream one answer, and go on serving (ARGS adds flags)
	@exec $(BIN)/python scripts/first_run.py '$(MODEL)' $(HTTP_PORT) $(GRPC_PORT) $(ARGS)

test: install ## Run the quick tests (JOBS at once; ARGS adds pytest's flags)
	$(PYTEST) -m 'not slow and not gpu' $(ARGS)

test-slow: install ## Run the long cases, as before a release: real models, every fault, the last release's client
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[eval]'
	$(PYTEST) -m 'slow and not gpu' $(ARGS)

test-gpu: install ## Run the tests that need a CUDA device
	$(BIN)/python -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "torch sees no CUDA device")'
	$(PYTEST) -m gpu $(ARGS)

lint: install ## Check style, types, imports, protos, and that stubs and the settings page are current
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/buf lint protos
	$(BIN)/python scripts/stubs.py --check
	$(BIN)/python scripts/settings_page.py --check

format: install ## Format the code
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

stubs: install ## Generate kvbaton/v1 from protos/
	$(BIN)/python scripts/stubs.py

docs: install ## Generate docs/settings.md, and the table in docs/compatibility.md
	$(BIN)/python scripts/settings_page.py
	$(BIN)/python -m tests.mesh.pairs

bench: install ## Measure one worker on a GPU, and vLLM beside it with ARGS='--vllm vllm'
	$(BIN)/python -m benchmarks.versus $(ARGS)

bench-mesh: install ## Measure the whole mesh on a GPU, beside that GPU's roofline
	$(BIN)/python -m benchmarks.serving $(ARGS)

chaos: install ## Kill, freeze and terminate services under load, and compare every stream
	$(BIN)/python -m benchmarks.chaos $(ARGS)

soak: install ## Send 100,000 requests under faults, and watch each service's memory
	$(BIN)/python -m benchmarks.soak $(ARGS)

simulate: install ## Run the mesh on a virtual clock and network, under faults that a seed chooses
	$(BIN)/python -m tests.simulation $(ARGS)

neighbours: install ## Send the heaviest legal requests, each beside streams that must not notice
	$(BIN)/python -m benchmarks.neighbours $(ARGS)

include cluster.mk

test-monitoring: install $(TOOLS)/prometheus/bin/prometheus $(TOOLS)/helm4/bin/helm ## Check the chart's dashboard and alerts on a real Prometheus
	PATH="$(TOOLS)/prometheus/bin:$(TOOLS)/helm4/bin:$$PATH" OMP_NUM_THREADS=1 $(CHECKS) --verbose tests/monitoring $(ARGS)

$(TOOLS)/prometheus/bin/prometheus: | install
	$(CONDA) $(TOOLS)/prometheus prometheus

CLIENTS := $(TOOLS)/clients
# From conda-forge, or without micromamba, the one that you have, which must be 22 or later.
NODE := $(if $(shell command -v micromamba),$(TOOLS)/nodejs/bin/node)
CLIENT_PATH = $(CLIENTS)/python/bin:$(CLIENTS)/node_modules/.bin:$(TOOLS)/nodejs/bin:$$PATH

test-clients: install $(CLIENTS)/python/.installed $(CLIENTS)/.installed $(CLIENTS)/tokenizer/tokenizer.json ## On Linux: run tool loops with agents' SDKs, Codex and Claude Code
	CLIENTS='$(CLIENTS)' CLIENT_PATH="$(CLIENT_PATH)" OMP_NUM_THREADS=1 unshare --user --map-root-user --net \
		sh -c 'ip link set lo up && exec "$$@"' - $(CHECKS) --verbose tests/clients $(ARGS)

$(CLIENTS)/python/.installed: tests/clients/requirements.txt | install
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --requirement $<
	touch $@

$(CLIENTS)/.installed: tests/clients/package.json $(NODE) | install
	install -D --mode=644 $< $(@D)/package.json
	PATH="$(CLIENT_PATH)" npm install --prefix $(@D) --engine-strict --no-package-lock --no-audit --no-fund
	touch $@

$(CLIENTS)/tokenizer/tokenizer.json: | install
	$(BIN)/hf download --quiet HuggingFaceTB/SmolLM2-135M-Instruct tokenizer.json tokenizer_config.json --local-dir $(@D)

$(TOOLS)/nodejs/bin/node: | install
	$(CONDA) $(TOOLS)/nodejs nodejs=22
