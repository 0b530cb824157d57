PYTHON ?= python3
BIN := .venv/bin
ARTEMIS := 2.40.0

.PHONY: run bench peers test test-cluster test-haproxy test-lowest test-otel test-peers test-prometheus test-quick test-s3 test-redis8 test-valkey torture lint format redis mariadb programs browser clean

run: .venv/installed redis
	$(BIN)/hoofbeat serve $(ARGS)

# Hundreds of brokers start, and each would compile the source if bytecode is not being written.
test:
	@$(MAKE) --no-print-directory -j2 .venv/installed-dev programs
	@$(MAKE) --no-print-directory -j2 lint browser
	@$(BIN)/python -m compileall -q broker frames hoofbeat
	$(BIN)/pytest -n 4 --dist worksteal $(ARGS)

test-quick: .venv/installed-dev programs
	@$(BIN)/python -m compileall -q broker frames hoofbeat
	$(BIN)/pytest -n 4 --dist worksteal -m quick $(ARGS)

test-redis8 test-valkey: test-%: .venv/installed-dev .servers/%/bin/redis-server
	@.servers/$*/bin/redis-server --version
	PATH="$(CURDIR)/.servers/$*/bin:$$PATH" $(BIN)/pytest -n 4 --dist worksteal -m any_redis $(ARGS)

test-cluster: .venv/installed-dev redis mariadb
	$(BIN)/pytest -n 3 --cluster -m cluster $(ARGS)

test-peers: .venv/installed-dev redis peers browser .servers/activemq6/installed .servers/spring/installed
	PEERS=1 PATH="$$PATH:$(CURDIR)/.servers/rabbitmq/bin" $(BIN)/pytest tests/peers $(ARGS)

test-haproxy: .venv/installed-dev redis
	@sh scripts/install haproxy
	$(BIN)/pytest --haproxy tests/transports/test_proxies.py $(ARGS)

test-otel: .venv/installed-dev redis .servers/collector/otelcol
	OTELCOL="$(CURDIR)/.servers/collector/otelcol" $(BIN)/pytest tests/otel $(ARGS)

test-prometheus: .venv/installed-dev redis .servers/prometheus/bin/prometheus
	PROMETHEUS="$(CURDIR)/.servers/prometheus/bin/prometheus" $(BIN)/pytest tests/admin/test_metrics.py $(ARGS)

test-s3: .venv/installed-dev redis .servers/seaweedfs/bin/weed
	PATH="$(CURDIR)/.servers/seaweedfs/bin:$$PATH" $(BIN)/pytest -n 2 --dist loadfile --s3 \
		tests/paging/test_as_in_memory.py tests/paging/test_s3_trouble.py $(ARGS)

test-lowest: build/lowest/installed programs browser
	@sh scripts/install-stompjs build/lowest/stompjs
	build/lowest/bin/pytest -n 4 --dist worksteal $(ARGS)

torture: .venv/installed-dev redis
	$(BIN)/python -m tests.torture $(ARGS)
	$(if $(ARGS),,$(BIN)/python -m tests.combinations)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	@sh scripts/install luacheck
	luacheck --quiet broker/store

# The peers are those on PATH or in .servers. `make peers` installs all three.
bench: .venv/installed-dev redis
	$(BIN)/python -m benchmarks.compare $(ARGS)

peers: .servers/rabbitmq/bin/rabbitmq-server .servers/artemis/bin/artemis
	@sh scripts/install activemq xstream jettison

format: .venv/installed-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

redis:
	@sh scripts/install redis-server

mariadb:
	@sh scripts/install mariadbd

programs:
	@sh scripts/install redis-server mariadbd chromium luacheck

browser: .venv/installed-dev
	@sh scripts/install chromium
	@sh scripts/install-stompjs .venv/stompjs
	@sh scripts/lint-js

clean:
	rm -rf .venv .servers build dist *.egg-info .mypy_cache .ruff_cache .pytest_cache .hypothesis .import_linter_cache

$(BIN)/pip:
	@sh scripts/create-venv $(PYTHON) .venv

.venv/installed: setup.cfg | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	@touch $@

.venv/installed-dev: setup.cfg | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	@touch $@ .venv/installed

# Each `name>=version` in setup.cfg is pinned to that version.
build/lowest/installed: setup.cfg
	@rm -rf $(@D)
	@sh scripts/create-venv $(PYTHON) $(@D)
	sed -nE 's/^ +([A-Za-z0-9._-]+)(\[.*\])?>=([0-9.]+).*/\1==\3/p' setup.cfg >$(@D)/constraints.txt
	$(@D)/bin/pip install --quiet --disable-pip-version-check --constraint $(@D)/constraints.txt --editable '.[dev]'
	@touch $@

.servers/redis8/bin/redis-server: PACKAGE := redis-server=8
.servers/valkey/bin/redis-server: PACKAGE := valkey-server
.servers/seaweedfs/bin/weed: PACKAGE := seaweedfs
.servers/prometheus/bin/prometheus: PACKAGE := prometheus
.servers/rabbitmq/bin/rabbitmq-server: PACKAGE := rabbitmq-server
.servers/redis8/bin/redis-server .servers/valkey/bin/redis-server .servers/seaweedfs/bin/weed \
		.servers/prometheus/bin/prometheus .servers/rabbitmq/bin/rabbitmq-server:
	@command -v micromamba >/dev/null || { echo "This target needs micromamba on PATH." >&2; exit 1; }
	micromamba create --quiet --yes --prefix "$(abspath $(@D)/..)" --override-channels -c conda-forge $(PACKAGE)

.servers/collector/otelcol: tests/otel/collector/main.go tests/otel/collector/go.mod
	@command -v go >/dev/null || { echo "This target needs Go on PATH." >&2; exit 1; }
	mkdir -p $(@D)
	cp $^ $(@D)
	cd $(@D) && go build -mod=mod -o $(@F) .

.servers/%/installed: tests/peers/%/pom.xml
	@sh scripts/install javac mvn
	@rm -rf $(@D)
	mvn --quiet --batch-mode --file $< dependency:copy-dependencies -DoutputDirectory="$(abspath $(@D))"
	@touch $@

.servers/artemis/bin/artemis:
	@sh scripts/install javac mvn
	mvn --quiet --batch-mode dependency:copy -DoutputDirectory=build \
		-Dartifact=org.apache.activemq:apache-artemis:$(ARTEMIS):tar.gz:bin
	mkdir -p .servers/artemis
	tar -xzf build/apache-artemis-$(ARTEMIS)-bin.tar.gz -C .servers/artemis --strip-components=1
