PYTHON ?= python3
VENV ?= .venv
# Further requirements for the environment, such as PINS='jax==0.11.*'.
PINS ?=
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q -n 2 --dist worksteal --durations 10
# uv leaves bytecode to the first import. If that may not be saved, each process compiles JAX's source anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-devices test-docs lint bench accelerator clean

demo: $(VENV)/.has-demo
	$(BIN)/python -m bayes_jax demo

test: $(VENV)/.has-test
	$(PYTEST) -m 'not docs' $(ARGS)

# The number of devices is fixed when JAX starts, so these tests need a run of their own.
# They use the kernels that users get, since those must respect the shards.
test-devices: $(VENV)/.has-test
	BAYES_JAX_KERNELS=auto JAX_PLATFORMS=cpu JAX_NUM_CPU_DEVICES=4 $(PYTEST) tests/on_four_devices.py $(ARGS)

# The notebooks, the manual's examples and the example for several hosts, with the settings that users have.
test-docs: $(VENV)/.has-test
	BAYES_JAX_KERNELS=auto JAX_NUMPY_DTYPE_PROMOTION=standard JAX_NUMPY_RANK_PROMOTION=allow $(PYTEST) -m docs $(ARGS)

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(ARGS)

# Conformance and speed on whatever device PYTHON's JAX finds. It installs nothing.
accelerator:
	$(PYTHON) -m benchmarks.accelerator $(ARGS)

clean:
	rm -rf .venv .venv-* .jax_cache .mypy_cache .pytest_cache .ruff_cache

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv

$(VENV)/.has-%: pyproject.toml | $(BIN)/uv
	$(BIN)/python .ci/run_uv.py pip install --quiet --editable '.[$*]' $(foreach pin,$(PINS),'$(pin)')
	touch $@
