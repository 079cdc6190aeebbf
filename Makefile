BIN := .venv/bin
ROOT := $(filter 0,$(shell id -u))

.DEFAULT_GOAL := help
.PHONY: help setup downloads demo kind-demo kind-test test bench lint unit e2e generate
.PHONY: dist dist-test publish snapshot update-pins

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / {printf "  make %-12s %s\n", $$1, $$2}' Makefile

demo: setup ## Run the MPS example on a local cluster (root)
	@$(BIN)/python -m hack.demo

kind-demo: setup ## Run the examples on a kind cluster with two GPU workers
	@$(BIN)/python -m hack.with_kind $(BIN)/python -m hack.kind_demo

kind-test: setup ## Run the end-to-end tests for kind
	$(BIN)/python -m hack.with_kind $(BIN)/pytest e2e/kind

# Each suite in two halves, side by side, as the tests mostly wait. Each prints when it has finished.
UNIT_HALF := tests/claims tests/controllers
E2E_HALF := e2e/real $(patsubst %,e2e/simulated/test_%.py,budgets guides sharing upgrade workloads)
HALVES := e2e-half e2e-rest unit-half unit-rest
.PHONY: $(HALVES)
unit-half: UNIT = $(UNIT_HALF)
unit-rest: UNIT = tests $(UNIT_HALF:%=--ignore=%)
e2e-half: E2E = $(E2E_HALF)
e2e-half: export DRA_CLUSTER := $(or $(DRA_CLUSTER),default)-half
e2e-rest: E2E = e2e $(E2E_HALF:%=--ignore=%)

test: setup ## Run every check and test
	@$(MAKE) --no-print-directory --jobs=2 --output-sync lint downloads
	@echo "Running the unit, integration and end-to-end tests. This takes about a quarter of an hour."
	@$(MAKE) --no-print-directory --jobs=4 --output-sync --keep-going --assume-old=downloads $(HALVES)

bench: downloads ## Run the benchmarks (root; ARGS=--help for options)
	@$(BIN)/python -m hack.bench $(ARGS)

lint: setup ## Check style, types, layers and generated code
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m hack.generate --check

unit-half unit-rest \
unit: downloads ## Run the unit and integration tests
ifdef ROOT
	$(BIN)/pytest $(or $(UNIT),tests)
else
	$(BIN)/pytest $(or $(UNIT),tests) -m "not root"
	@echo "Left out, because they need root: the tests marked 'root' (mounts, cgroups, MPS daemons)."
endif

e2e-half e2e-rest \
e2e: downloads ## Run the end-to-end tests on a local cluster (root)
ifdef ROOT
	$(BIN)/pytest $(or $(E2E),e2e)
else
	@echo "Left out, because they need root: the end-to-end tests."
endif

generate: setup ## Regenerate the generated code and the manual's reference tables
	$(BIN)/python -m hack.generate
	$(BIN)/python -m hack.distribution write-version

dist: setup ## Build the wheel, images, SBOMs and chart into dist/ (root; ARGS=--help for options)
	@$(BIN)/python -m hack.distribution build $(ARGS)

dist-test: downloads ## Test what is in dist/, with a registry and a cluster of its own (root)
	DRA_CLUSTER=$${DRA_CLUSTER:-default}-dist $(BIN)/pytest e2e/check_dist.py
	DRA_DIST=dist $(BIN)/pytest tests/cli/test_installation.py

publish: setup ## Push the images and the chart in dist/ to REGISTRY=HOST/PATH (root)
	@$(BIN)/python -m hack.distribution publish "$(REGISTRY)"

snapshot: setup ## At a release: record its commit, and the names that it promises
	$(BIN)/python -m hack.released

setup: ## Install Debian packages, uv and the virtual environment
	@hack/setup

downloads: setup ## Fetch Kubernetes, containerd and NVIDIA's programs into the cache
	@$(BIN)/python -m hack.downloads fetch

update-pins: setup ## Move the Debian pins to the current versions
	$(BIN)/python -m hack.downloads update-pins
