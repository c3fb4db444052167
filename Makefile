PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: help demo run sync test quick lint bench lock secrets image package cluster fuzz soak

help: ## List the targets
	@sed -n 's/^\([a-z]*\):.*## /\1\t/p' Makefile

demo: $(READY) ## Import a sample on throwaway servers and query it
	@$(BIN)/brainztableinator demo

run: $(READY) ## Serve on private servers; DUMP=folder loads a dump
	@$(BIN)/brainztableinator local $(if $(DUMP),"$(patsubst ~/%,$(HOME)/%,$(DUMP))") $(ARGS)

sync: $(READY) ## Mirror MusicBrainz on a private PostgreSQL, and keep it current
	@$(BIN)/brainztableinator local --sync $(ARGS)

test: $(READY) ## All tests, on real servers
	$(BIN)/pytest -n 4 --dist worksteal $(ARGS)

quick: $(READY) ## The inner loop: unit and storage tests
	$(BIN)/pytest -q tests/unit tests/integration/storage $(ARGS)

lint: $(READY) ## ruff, mypy and the import layers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY) ## The benchmark; ARGS="--records 2000000 --seed 7"
	$(BIN)/python -m tests.benchmarks $(ARGS)

image: $(READY) ## Build the image with buildah and import records through it
	$(BIN)/pytest -m extended tests/extended/test_image.py

package: $(READY) ## Install from a wheel and from git, and import records
	$(BIN)/pytest -m extended tests/extended/test_package.py

cluster: $(READY) ## Kill the queue leader of a three-node RabbitMQ in mid-import
	$(BIN)/pytest -m extended tests/extended/test_cluster.py

fuzz: $(READY) ## Fuzz the message decoder and the dump reader for MINUTES each (3)
	$(BIN)/pytest -n 2 -m extended tests/extended/test_fuzz.py

soak: $(READY) ## Import under random faults for MINUTES (20)
	$(BIN)/pytest -s -m extended tests/extended/test_soak.py

# The folder keeps others out; the files must be readable by each container's user.
secrets: ## Generate the passwords that compose.yaml needs
	@mkdir -p -m 700 secrets
	@for file in secrets/postgres_password secrets/rabbitmq_password; do \
		[ -s $$file ] || $(PYTHON) -c 'import secrets; print(secrets.token_hex(16))' >$$file; chmod 644 $$file; \
	done

PIN = $(BIN)/uv pip compile --quiet --universal --python-version 3.15 --no-header --no-annotate pyproject.toml
lock: $(READY) ## Pin the dependencies again
	$(PIN) --all-extras -o requirements-dev.lock
	$(PIN) -c requirements-dev.lock -o requirements.lock

# Debian's python3 lacks ensurepip until python3-venv is installed; venv says so itself.
$(READY): pyproject.toml requirements-dev.lock
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --requirement requirements-dev.lock
	$(BIN)/pip install --quiet --no-deps --editable .
	@touch $@
