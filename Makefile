PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint api

demo: .venv/ready
	$(BIN)/advgeom demo

test: .venv/ready
	$(BIN)/pytest

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

api: .venv/ready
	$(BIN)/python docs/api.py

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check torch==2.13.0 --editable ".[dev]"
	touch $@
