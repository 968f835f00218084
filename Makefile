PYTHON ?= python3
VENV ?= .venv
# Further requirements for the environment, such as PINS='jax==0.11.*'.
PINS ?=
ACCURACY := last_rows or export or every_score or thousand or condition_number
BIN := $(VENV)/bin

.PHONY: demo test lint bench accelerator clean

demo: $(VENV)/.has-demo
	$(BIN)/python -m bayes_jax demo

test: $(VENV)/.has-test
	$(BIN)/python -m pytest -q -n 2 --dist loadfile $(ARGS)

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(ARGS)

# Accuracy and speed on whatever device JAX finds. Pass PINS='jax[cuda13]' or PINS='jax[tpu]'.
accelerator: $(VENV)/.has-test
	$(BIN)/python -m pytest -q tests/test_platforms.py tests/test_scoring.py tests/test_missing.py -k '$(ACCURACY)'
	$(BIN)/python -m benchmarks full missing --rounds 2

clean:
	rm -rf .venv .venv-* .mypy_cache .pytest_cache .ruff_cache

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]' $(foreach pin,$(PINS),'$(pin)')
	touch $@
