# Each target sets up its own virtual environment. Only `test` needs PyTorch.
PYTHON ?= python3
export PYTHONPATH := tests

.PHONY: demo test check proto bench simulate chaos

demo: .venv-demo/ready
	@.venv-demo/bin/python examples/demo.py

test: .venv-test/ready
	.venv-test/bin/pytest -n 3 $(ARGS)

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

chaos: .venv-bench/ready
	.venv-bench/bin/python tests/chaos.py $(ARGS)

.venv-%/ready: requirements/%.txt pyproject.toml
	@echo "Setting up $(@D)"
	@$(PYTHON) -m venv $(@D)
	@$(@D)/bin/pip install --quiet --requirement $<
	@touch $@
