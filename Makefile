PYTHON ?= python3
VENV ?= .venv
# Further requirements for the environment, such as PINS='jax==0.11.*'.
PINS ?=
# lowest-direct installs the lower bound of each dependency.
RESOLUTION ?= highest
BIN := $(VENV)/bin
CPP := $(wildcard $(addprefix bayes_jax/_kernels/*/src/*.,cc h))
PYTEST := $(BIN)/python -m pytest -q -n 2 --dist worksteal --durations 10
# uv leaves bytecode to the first import. If that may not be saved, each process compiles JAX's source anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs chart quick test test-devices test-docs test-cuda test-sanitized lint lint-cpp bench accelerator clean

demo: $(VENV)/.has-demo
	$(BIN)/python -m bayes_jax demo

quick: $(VENV)/.has-test
	$(PYTEST) -m quick $(ARGS)

test: $(VENV)/.has-test
	$(PYTEST) -m 'not docs and not cuda' $(ARGS)

# Any warning fails the build.
docs: $(VENV)/.has-docs
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs --doctree-dir build/doctrees . build/site
	@echo "Open build/site/index.html"

# The number of devices is fixed when JAX starts, so these tests need a run of their own.
# They use the kernels that users get, since those must respect the shards.
test-devices: $(VENV)/.has-test
	BAYES_JAX_KERNELS=auto JAX_PLATFORMS=cpu JAX_NUM_CPU_DEVICES=4 $(PYTEST) tests/on_four_devices.py $(ARGS)

# The notebooks, the manual's examples and the programs in examples/, with the settings that users have.
test-docs: $(VENV)/.has-test
	BAYES_JAX_KERNELS=auto JAX_NUMPY_DTYPE_PROMOTION=standard JAX_NUMPY_RANK_PROMOTION=allow $(PYTEST) -m docs $(ARGS)

# The GPU kernels, with no GPU: run on the CPU, and compiled for an H100 and, in turn, three other cards. It needs Linux.
test-cuda: $(VENV)/.has-test-cuda
	$(PYTEST) -m cuda $(ARGS)

# The native kernels under AddressSanitizer and UBSan, on Linux with GCC. Optimized, they compile four times as slowly.
# The plain code takes the tiles of AVX-512.
SANITIZED := build/sanitized
test-sanitized: $(VENV)/.has-test
	CXXFLAGS='-O0 -g1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all -DBJ_WIDE_PLAIN -Wno-psabi' \
		$(BIN)/python bayes_jax/_kernels/native/build.py $(SANITIZED)
	BAYES_JAX_LIBRARIES=$(SANITIZED) ASAN_OPTIONS=detect_leaks=0:malloc_context_size=0 \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		$(PYTEST) --capture=sys tests/test_native.py tests/test_conformance.py -k 'not xla' $(ARGS)

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# It needs clang-format and clang-tidy 19 on PATH.
lint-cpp: $(VENV)/.has-lint
	clang-format --dry-run --Werror $(CPP) bayes_jax/_kernels/cuda/src/*.cuh tests/emulator/*.cc tests/emulator/*.h
	clang-tidy --quiet $(filter %.cc,$(CPP)) -- -std=c++17 -Wall -Wextra \
		-isystem "$$($(BIN)/python -c 'import jax; print(jax.ffi.include_dir())')"

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(ARGS)

chart: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks full --save docs/speed.json
	$(BIN)/python -m benchmarks.chart docs/speed.json

# Conformance and speed on whatever device PYTHON's JAX finds. It installs nothing.
accelerator:
	$(PYTHON) -m benchmarks.accelerator $(ARGS)

clean:
	rm -rf .venv .venv-* .jax_cache .mypy_cache .pytest_cache .ruff_cache build bayes_jax/_kernels/native/lib

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv

# Installing builds the native kernels, so it is done again when their source changes.
$(VENV)/.has-%: pyproject.toml $(CPP) | $(BIN)/uv
	$(BIN)/python .ci/run_uv.py pip install --quiet --resolution $(RESOLUTION) --reinstall-package bayes-jax \
		--editable '.[$*]' $(foreach pin,$(PINS),'$(pin)')
	touch $@
