# Each target sets up its own virtual environment. Only the tests need PyTorch.
PYTHON ?= python3
OLDEST_PYTHON ?= python3.10
NEWEST_PYTHON ?= python3.14
export PYTHONPATH := tests
# Each install compiles the meter, and most of that time goes into Zig's own support files.
export ZIG_GLOBAL_CACHE_DIR := $(CURDIR)/.zig-cache

.PHONY: demo test test-all test-versions check proto bench simulate chaos verdicts

demo: .venv-demo/ready
	@.venv-demo/bin/python examples/demo.py

# The tests import a small part of PyTorch, and compiling all of it takes most of a minute.
.venv-test/ready: PIP_OPTIONS = --no-compile
test: .venv-test/ready
	.venv-test/bin/pytest -n 4 -m "not thorough" $(ARGS)

test-all: .venv-test/ready
	.venv-test/bin/pytest -n 4 $(ARGS)

# NVIDIA's own libcuda, which loads without a card. Without it, the tests against it are skipped.
.driver:
	micromamba create --yes --quiet --prefix $(CURDIR)/$@ --channel conda-forge cuda-compat-impl=595

# The ends of the supported range: the oldest Python with the oldest PyTorch, and the newest of both.
.venv-oldest/ready: PYTHON = $(OLDEST_PYTHON)
.venv-newest/ready: PYTHON = $(NEWEST_PYTHON)
test-versions: .venv-oldest/ready .venv-newest/ready
	for venv in $(^D); do $$venv/bin/pytest -n 3 --ignore tests/e2e/test_installed.py \
	  --ignore tests/e2e/test_reports.py $(ARGS) || exit; done

check: .venv-check/ready .venv-proto/ready
	.venv-check/bin/ruff check .
	.venv-check/bin/ruff format --check .
	.venv-check/bin/mypy
	.venv-check/bin/lint-imports
	fresh=$$(mktemp -d) && scripts/generate .venv-proto/bin/python $$fresh && \
	  diff $$fresh/protocol.py leased && diff $$fresh/rpc/leased_pb2.py leased/rpc && rm -r $$fresh

proto: .venv-proto/ready
	scripts/generate .venv-proto/bin/python leased

bench: .venv-bench/ready
	.venv-bench/bin/python -m benchmarks $(ARGS)

simulate: .venv-demo/ready
	.venv-demo/bin/python -m simulation $(if $(SEED),--seed $(SEED)) $(ARGS)

verdicts: .venv-test/ready
	TEST_SUITE_SEEDS=$(or $(SEEDS),200) .venv-test/bin/pytest -n 3 tests/e2e/test_generated_suites.py

chaos: .venv-bench/ready
	.venv-bench/bin/python tests/chaos.py $(ARGS)

.venv-%/ready: requirements/%.txt pyproject.toml setup.py $(wildcard native/*.[ch] native/view/*.c native/*.py)
	@echo "Setting up $(@D)"
	@$(PYTHON) -m venv $(@D)
	@$(@D)/bin/pip install --quiet $(PIP_OPTIONS) --requirement $<
	@touch $@
