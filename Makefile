PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint api tutorials site

demo: .venv/ready
	$(BIN)/advgeom demo

# The test models are too small to use a second thread well, so two processes take one each.
# They take the files in the order that tests/conftest.py gives. Bytecode is kept, since tests start more processes.
test: .venv/ready
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

api: .venv/ready
	$(BIN)/python docs/api.py

tutorials: .venv/ready
	$(BIN)/python docs/transcripts.py

# Every warning is an error, so a broken link or a page that the README does not list fails the build.
site: .venv/ready
	rm -rf site
	$(BIN)/sphinx-build --quiet --fail-on-warning --conf-dir docs . site
	cp site/README.html site/index.html

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check torch==2.13.0 --editable ".[dev]"
	touch $@
