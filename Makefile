# Each target sets up what it needs in $(VENV). To choose the interpreter: make test PYTHON=python3.15
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --editable
MERMAID := $(VENV)/node_modules/@mermaid-js/tiny/dist/mermaid.tiny.js
AXE := $(VENV)/axe/node_modules/axe-core/axe.min.js

.PHONY: demo test test-all lint docs bench scaling

demo: $(VENV)/.base
	@$(BIN)/session-router demo

test: $(VENV)/.dev
	$(BIN)/pytest -n auto --dist loadfile -m "not slow" $(ARGS)

test-all: $(VENV)/.dev $(VENV)/.docs $(AXE)
	$(BIN)/pytest -n auto --dist loadfile $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.docs $(MERMAID)
	$(BIN)/python -m zensical build --clean --strict
	cp $(MERMAID) site/assets/
	@echo "To read the site, run: $(BIN)/python -m http.server --bind 127.0.0.1 --directory site"

bench: $(VENV)/.dev
	@$(BIN)/python -m benchmarks $(ARGS)

scaling: $(VENV)/.dev
	@$(BIN)/python -m benchmarks.scaling $(ARGS)

# venv installs pip last, so an incomplete environment has no pip and is created again.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15))' 2>/dev/null || { \
		echo "session-router needs Python 3.15 or newer, but '$(PYTHON) --version' says: $$($(PYTHON) --version 2>&1)"; \
		echo "Select a newer interpreter, as in: make $(MAKECMDGOALS) PYTHON=python3.15"; exit 1; } >&2
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/pip
	$(INSTALL) .
	@touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/pip
	$(INSTALL) '.[dev]'
	@touch $@ $(VENV)/.base

$(VENV)/.docs: pyproject.toml | $(BIN)/pip
	$(INSTALL) '.[all]' --group docs
	@touch $@ $(VENV)/.base

$(MERMAID): | $(BIN)/pip
	npm install --silent --no-save --prefix $(VENV) '@mermaid-js/tiny@^12.4.0'

# Its own prefix, because npm removes the other unsaved packages of a prefix.
$(AXE): | $(BIN)/pip
	npm install --silent --no-save --prefix $(VENV)/axe 'axe-core@^4.14.2'
