PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test test-gpu test-slurm lint docs bench bench-gpu

demo: .venv/.recipes
	$(BIN)/onward train digits run_dir=runs/digits

# The tests start hundreds of processes, and where Python writes no bytecode, each would compile src.
# A third worker keeps two cores busy while a test waits for the disk, a rank or a timeout.
test: .venv/.dev
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -n 3 --dist loadfile

test-gpu: .venv/.dev
	$(BIN)/pytest --gpu tests/gpu

# As root, with SLURM installed. Nothing outside the namespaces reaches its daemons, or outlives it.
test-slurm: .venv/.dev
	unshare --net --pid --kill-child --mount-proc $(BIN)/pytest tests/slurm/scenarios.py

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Every page is read afresh, since an edit to one can break a link in another.
docs: .venv/.docs
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs build/docs
	@echo "The manual is at build/docs/index.html."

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

.venv/.docs: .venv/.recipes
	$(PIP) --group docs
	touch $@

.venv/.peers: .venv/.recipes
	$(PIP) --group peers
	touch $@
