MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
ARGS ?=
PYTHON ?= python3
VENV ?= .venv

BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
INSTALLED_DEV := $(VENV)/.installed-dev
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: serve install test test-gpu lint proto docs

serve: $(INSTALLED)
	@exec $(BIN)/trunkline serve --model "$(MODEL)" $(ARGS)

install: $(INSTALLED_DEV)

test: $(INSTALLED_DEV)
	@scripts/install_test_tools.sh $(VENV)
	@$(BIN)/python -m compileall -q services tests/support # Tests start hundreds of processes, which may not write bytecode.
	$(BIN)/pytest $(ARGS)

test-gpu: $(INSTALLED_DEV)
	@scripts/install_test_tools.sh $(VENV)
	$(BIN)/python -m tests.gpu.run $(ARGS)

lint: $(INSTALLED_DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=.src $(BIN)/lint-imports --no-logo

proto: $(INSTALLED_DEV)
	scripts/generate_stubs.sh $(BIN)/python .src

docs: $(INSTALLED_DEV)
	$(BIN)/python scripts/generate_flag_tables.py docs/flags.md
	$(BIN)/python -m scripts.generate_result_tables
	$(BIN)/python -m scripts.draw_decode_chart
	$(BIN)/python -m scripts.draw_matrix_chart

$(INSTALLED): pyproject.toml
	scripts/install.sh $(PYTHON) $(VENV)
	@touch $@

$(INSTALLED_DEV): $(INSTALLED)
	$(BIN)/python -m pip install --group dev
	@touch $@
