PYTHON ?= python3
BIN := .venv/bin

.PHONY: run bench test lint format redis browser clean

run: .venv/installed redis
	$(BIN)/hoofbeat serve $(ARGS)

test: lint redis browser
	$(BIN)/pytest -n 3 $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-dev redis
	$(BIN)/python -m benchmarks.compare $(ARGS)

format: .venv/installed-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

redis:
	@sh scripts/install-redis

browser: .venv/installed-dev
	@sh scripts/install-chromium
	@sh scripts/install-stompjs .venv/stompjs

clean:
	rm -rf .venv build dist *.egg-info .mypy_cache .ruff_cache .pytest_cache .hypothesis .import_linter_cache

$(BIN)/pip:
	@sh scripts/create-venv $(PYTHON) .venv

.venv/installed: setup.cfg | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	@touch $@

.venv/installed-dev: setup.cfg | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	@touch $@ .venv/installed
