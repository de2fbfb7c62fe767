# Every target sets up what it needs, in .venv. TORCH picks another torch, as in `make test TORCH=torch==2.14.1`.
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
LOWEST := $(PYTHON) scripts/lowest_versions.py
# Compiling all of torch would take most of the time of an install. Python compiles the part that is used instead.
INSTALL := install -q --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-zoo test-lowest lint proto proto-check reference manual benchmarks zoo soak

demo: .venv/installed
	$(BIN)/wlab demo $(ARGS)

# Tests also wait for servers and timers, so three workers keep two cores busy.
test: .venv/dev-installed
	$(BIN)/pytest -q -n 3 --dist worksteal $(ARGS)

# Surgery and `attach` again, on a second torch and with torchvision, and the public training scripts if
# ../shared/scripts has them. That environment takes about 6 GB.
test-zoo: .venv-zoo/installed
	.venv-zoo/bin/pytest -q -n 2 tests/slow/test_public_scripts.py tests/slow/test_libraries.py \
		tests/integrations/test_attach.py tests/surgery/test_architectures.py tests/surgery/test_survival.py

# The main paths again, on the lowest versions that pyproject.toml allows.
test-lowest: .venv-lowest/installed
	.venv-lowest/bin/pytest -q -n 2 @tests/lowest.txt $(ARGS)

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

proto: .venv-proto/installed
	.venv-proto/bin/python scripts/generate_protocol.py

proto-check: .venv-proto/installed
	.venv-proto/bin/python scripts/generate_protocol.py --check

reference: .venv/installed
	$(BIN)/python scripts/generate_reference.py

# Runs the manual's examples, and writes their output into its pages.
manual: .venv/dev-installed
	$(BIN)/python scripts/update_guides.py $(ARGS)

# The long forms of the tests that sample their cases, and 20 minutes of edits.
soak: .venv/dev-installed
	WLAB_TEST_KILLS=100 WLAB_TEST_FUZZ=40000 $(BIN)/pytest -q -rP tests/slow/test_crashes.py tests/slow/test_fuzz.py \
		tests/slow/test_killed_batches.py
	WLAB_TEST_SIGNALS=200 $(BIN)/pytest -q tests/slow/test_signals.py
	WLAB_TEST_LOOPS=1000 $(BIN)/pytest -q tests/integrations/test_loop_shapes.py
	WLAB_TEST_DAMAGES=100 $(BIN)/pytest -q -rP tests/slow/test_damages.py
	WLAB_TEST_ALL=1 $(BIN)/pytest -q -n 2 $$(grep -rlE '^from sampling import|with_checks' tests --include='test_*.py')
	$(BIN)/python benchmarks/soak.py

benchmarks: .venv/installed
	$(BIN)/pip $(INSTALL) cleanlab torch-pruning -e '.[onnx,tensorboard]'
	for script in benchmarks/bench_*.py; do $(BIN)/python $$script || exit 1; done

zoo: .venv-zoo/installed
	.venv-zoo/bin/python benchmarks/zoo_pause.py
	.venv-zoo/bin/python benchmarks/zoo_doctor.py
	.venv-zoo/bin/python benchmarks/zoo_surgery.py $(ARGS)

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip $(INSTALL) '$(TORCH)' -e .
	touch $@

.venv/dev-installed: .venv/installed
	$(BIN)/pip $(INSTALL) -e '.[dev]'
	touch $@

.venv-zoo/installed: pyproject.toml
	$(PYTHON) -m venv .venv-zoo
	.venv-zoo/bin/pip $(INSTALL) torch==2.14.1 torchvision==0.29.1 -e '.[zoo]'
	touch $@

# conda-forge has the oldest Python, and a CPU build of the oldest torch. Without micromamba, this takes $(PYTHON), and
# pip installs a CUDA build of several GB.
.venv-lowest/installed: pyproject.toml
	rm -rf .venv-lowest
	if command -v micromamba >/dev/null; then \
		micromamba create -q -y -p ./.venv-lowest -c conda-forge pip "python=$$($(LOWEST) python)" \
			"pytorch==$$($(LOWEST) torch)=cpu_generic*"; \
	else $(PYTHON) -m venv .venv-lowest; fi
	$(LOWEST) > .venv-lowest/constraints.txt
	.venv-lowest/bin/pip $(INSTALL) -c .venv-lowest/constraints.txt -e '.[onnx]' pytest pytest-timeout pytest-xdist
	touch $@

# protoc has an environment of its own, since this release of it needs an old protobuf.
.venv-proto/installed:
	$(PYTHON) -m venv .venv-proto
	.venv-proto/bin/pip $(INSTALL) grpcio-tools==1.66.2
	touch $@
