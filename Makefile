PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test test-gpu lint bench bench-gpu

demo: .venv/.recipes
	$(BIN)/onward train digits run_dir=runs/digits

test: .venv/.dev
	$(BIN)/pytest -n 2 --dist loadfile

test-gpu: .venv/.dev
	$(BIN)/pytest --gpu tests/gpu

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/.peers
	$(BIN)/python -m benchmarks

bench-gpu: .venv/.peers
	$(BIN)/python -m benchmarks gpu

# Dependency groups need pip 25.1.
.venv/.pip:
	$(PYTHON) -m venv .venv
	$(PIP) "pip>=25.1"
	touch $@

.venv/.recipes: .venv/.pip pyproject.toml constraints.txt
	$(PIP) --editable ".[recipes]"
	touch $@

.venv/.dev: .venv/.pip pyproject.toml constraints.txt
	$(PIP) --editable ".[recipes,storage,tensorboard,mlflow,wandb]" --group dev
	touch $@ .venv/.recipes

.venv/.peers: .venv/.recipes
	$(PIP) --group peers
	touch $@
