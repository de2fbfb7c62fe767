# Every target sets up what it needs, in .venv. TORCH picks another torch, as in `make test TORCH=torch==2.14.1`.
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: demo test lint proto proto-check benchmarks

demo: .venv/installed
	$(BIN)/wlab demo $(ARGS)

test: .venv/dev-installed
	$(BIN)/pytest -q -n 2 $(ARGS)

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

proto: .venv-proto/installed
	.venv-proto/bin/python scripts/generate_protocol.py

proto-check: .venv-proto/installed
	.venv-proto/bin/python scripts/generate_protocol.py --check

benchmarks: .venv/installed
	for script in benchmarks/bench_*.py; do $(BIN)/python $$script || exit 1; done

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q '$(TORCH)' -e .
	touch $@

.venv/dev-installed: .venv/installed
	$(BIN)/pip install -q -e '.[dev]'
	touch $@

# protoc has an environment of its own, since this release of it needs an old protobuf.
.venv-proto/installed:
	$(PYTHON) -m venv .venv-proto
	.venv-proto/bin/pip install -q grpcio-tools==1.66.2
	touch $@
