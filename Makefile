PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install test lint demo demo-offline bench

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[datasets,tensorboard,wandb,qlora,dev,bench]"
	touch $@

test: $(INSTALLED)
	$(BIN)/python -m pytest --numprocesses 2 --quiet -m "not null_gpu"

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py chat

demo-offline: $(INSTALLED)
	HF_HUB_OFFLINE=1 $(BIN)/python examples/demo.py offline

bench: $(INSTALLED)
	$(BIN)/python benchmarks/speed.py
