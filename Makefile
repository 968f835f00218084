PYTHON ?= python3
VENV ?= .venv
# Further requirements for the environment, such as PINS='jax==0.11.*'.
PINS ?=
BIN := $(VENV)/bin

.PHONY: demo test lint bench clean

demo: $(VENV)/.has-demo
	$(BIN)/python -m bayes_jax._demo

test: $(VENV)/.has-test
	$(BIN)/python -m pytest -q -n 2 --dist loadfile $(ARGS)

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(ARGS)

clean:
	rm -rf .venv .venv-* .mypy_cache .pytest_cache .ruff_cache

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]' $(foreach pin,$(PINS),'$(pin)')
	touch $@
