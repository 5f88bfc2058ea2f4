# Images, the chart and the cluster test. The Makefile includes this.
BUILDER ?= docker
TAG ?= $(shell sed -n 's/^appVersion: //p' helm/kvbaton/Chart.yaml)
IMAGE = $(if $(REGISTRY),$(REGISTRY)/)kvbaton
TOOLS := $(CURDIR)/$(VENV)/tools
CHECKS := $(BIN)/pytest -o 'python_files=check_*.py'
# Both major versions from conda-forge, or without micromamba, the one that you have.
HELMS ?= $(if $(shell command -v micromamba),$(TOOLS)/helm3/bin/helm $(TOOLS)/helm4/bin/helm,helm)
CONDA := micromamba create --yes --quiet --channel conda-forge --prefix

.PHONY: images push chart-schema lint-chart test-cluster keep-cluster

images: ## Build both images (BUILDER is docker, podman or buildah; BUILD_ARGS adds flags)
	$(BUILDER) build $(BUILD_ARGS) --target services --tag '$(IMAGE)-services:$(TAG)' .
	$(BUILDER) build $(BUILD_ARGS) --target worker --tag '$(IMAGE)-worker:$(TAG)' .

push: ## Build both images and publish them to REGISTRY
	$(if $(REGISTRY),,$(error name your registry: make push REGISTRY=registry.example.com/team))
	$(MAKE) images
	$(BUILDER) push '$(IMAGE)-services:$(TAG)'
	$(BUILDER) push '$(IMAGE)-worker:$(TAG)'

chart-schema: install ## Generate the chart's values schema, after a change to its values or to the settings
	$(BIN)/python helm/schema.py

lint-chart: install $(filter $(TOOLS)/%,$(HELMS)) ## Lint the chart, and validate every example against Kubernetes' schemas
	$(BIN)/python helm/schema.py --check
	HELMS='$(HELMS)' $(CHECKS) --quiet tests/helm

NODE_TOOLS := $(TOOLS)/node/bin/kubelet $(TOOLS)/helm4/bin/helm $(TOOLS)/valkey/bin/valkey-server
ON_NODE = PATH="$(TOOLS)/node/bin:$(TOOLS)/helm4/bin:$$PATH:$(TOOLS)/valkey/bin" CLUSTER_IPV6='$(IPV6)'

test-cluster: install $(NODE_TOOLS) ## As root: test the chart on a new local cluster (IPV6=1 for IPv6 only), or on CONTEXT with REGISTRY
	$(ON_NODE) CLUSTER_CONTEXT='$(CONTEXT)' CLUSTER_REGISTRY='$(REGISTRY)' \
		$(CHECKS) --exitfirst --verbose --capture=no --timeout=3600 --durations=0 tests/cluster $(ARGS)

keep-cluster: install $(NODE_TOOLS) ## As root: keep a local cluster, which test-cluster then uses and leaves as a failed check left it
	$(ON_NODE) exec $(BIN)/python -m tests.cluster.local

# Without micromamba, the tests of records use a valkey-server or redis-server on PATH.
test test-slow: $(if $(shell command -v micromamba),$(TOOLS)/valkey/bin/valkey-server)

$(TOOLS)/valkey/bin/valkey-server: | install
	$(CONDA) $(TOOLS)/valkey valkey-server

$(TOOLS)/helm%/bin/helm:
	$(CONDA) $(TOOLS)/helm$* kubernetes-helm=$*

$(TOOLS)/node/bin/kubelet:
	$(CONDA) $(TOOLS)/node kubernetes-server=1.34 kubernetes-client=1.34 etcd coredns grpcurl jaeger-all-in-one
