PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m uv pip install --quiet --compile-bytecode --python $(BIN)/python --constraint constraints.txt
export DAGSTER_DISABLE_TELEMETRY := 1

.PHONY: help install demo dev test test-system lint test-databases model fuzz soak soak-live bench bench-quick bench-age pin

help: ## List the targets
	@grep -E '^[a-z-]+:.*## ' Makefile | sed -E 's/:.*## /\t/' | expand -t 16

install: .venv/installed ## Create .venv, with the lakehouse command

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed. Try: make PYTHON=python3.11")'
	@echo "Installing into .venv"
	@$(PYTHON) -m venv .venv
	@$(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt uv
	@$(INSTALL) --editable '.[dev]'
	@touch $@

demo: install ## Watch change files become tables and reports
	@$(BIN)/lakehouse demo build/demo

dev: install ## Open the examples in the Dagster UI
	@$(BIN)/lakehouse init .
	@$(BIN)/lakehouse dev

test: install ## Run the tests, on real Spark and Iceberg
	$(BIN)/pytest --numprocesses 2 --dist loadfile

test-system: install ## Run the longer tests, which need SeaweedFS, Maven, micromamba, PostgreSQL, MySQL, MariaDB and Chromium on PATH
	$(BIN)/pytest -m system

test-databases: install ## Compare tables with real databases, for 20 seeds of each: from Debezium's files, from a URL, and from both
	$(BIN)/python -m lakehouse_tests.databases
	$(BIN)/python -m lakehouse_tests.databases --from-url
	$(BIN)/python -m lakehouse_tests.databases --mended advised
	$(BIN)/python -m lakehouse_tests.databases --mended default

model: install ## Run 2,000 random steps against a plain model; SEED=n picks them
	$(BIN)/python -m lakehouse_tests.model --steps 2000 $(if $(SEED),--seed $(SEED))

fuzz: install ## Give the readers and parsers 140,000 damaged inputs; SEED=n picks them
	$(BIN)/python -m lakehouse_tests.fuzz $(if $(SEED),--seed $(SEED))

lint: install ## Check style, types, the direction of imports and the CloudFormation template
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/cfn-lint deploy/cloudformation.yaml

soak: install ## Race writers through 100 kills and 100 conflicts; SEED=n repeats a run's choices
	$(BIN)/python -m lakehouse_tests.soak $(if $(SEED),--seed $(SEED))

soak-live: install ## Follow PostgreSQL through 200 kills of the syncs, their connections and the server; KIND=mysql or mariadb
	$(BIN)/python -m lakehouse_tests.soak.live $(if $(KIND),--kind $(KIND)) $(if $(SEED),--seed $(SEED))

.venv/bench-installed: .venv/installed
	@$(INSTALL) --editable '.[bench]'
	@touch $@

bench: .venv/bench-installed ## Measure every figure that has a target; needs Maven, SeaweedFS and PostgreSQL on PATH
	$(BIN)/python -m benchmarks

bench-quick: .venv/bench-installed ## Measure the headline workloads, beside the recipe, DuckDB and delta-rs; needs Maven on PATH
	$(BIN)/python -m benchmarks headlines

bench-age: .venv/bench-installed ## Measure a project after 10,000 syncs; KEEP=dir keeps it, and goes on from there
	$(BIN)/python -m benchmarks age --syncs 10000 $(if $(KEEP),--keep $(KEEP))

pin: install ## Write the versions in .venv to constraints.txt
	$(BIN)/python -m uv pip freeze --quiet --exclude-editable --python $(BIN)/python > constraints.txt
