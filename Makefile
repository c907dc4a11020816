# Every target sets up what it needs, on Debian 12 or 13. docs/lab.md describes the lab.

BIN := .venv/bin
INHW_LAB_CACHE ?= $(HOME)/.cache/inhw-lab
SUDO := $(if $(filter 0,$(shell id -u)),,sudo --preserve-env=INHW_LAB_CACHE,INHW_LAB_ACCEL)
APT := $(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get -q -o Acquire::Retries=5 -o DPkg::Lock::Timeout=600
# The lab installs its own tools when it first builds its image.
PACKAGES := python3 python3-venv ca-certificates gcc libc6-dev
CROSS_TOOLS := gcc-aarch64-linux-gnu libc6-dev-arm64-cross
CROSS := $(if $(filter arm64-x86_64,$(ARCH)-$(shell uname -m)),$(CROSS_TOOLS))
need = @$(if $(strip $1),dpkg -s $1 > /dev/null 2>&1 || { $(APT) update && $(APT) install -y --no-install-recommends $1; })
LAB_TESTS ?= tests/lab
export INHW_LAB_CACHE

.PHONY: demo test test-all lint test-unit test-lab test-rest bench deb rpm image packages
.NOTPARALLEL:

demo: packages
	tests/lab/run --loop tests/lab/demo.sh

test: lint test-unit test-lab

test-all: test test-rest

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-unit: .venv/installed
	$(BIN)/pytest -q tests/unit

# One lab test of each capability is marked `core`. The lean kernel compiles at the lowest priority while the tests on
# Debian's kernels run. Its own tests come last, and wait for it or report why it failed.
test-lab: MARKS = core
test-rest: MARKS = not core
test-rest: TOOLS = rpm umoci git $(CROSS_TOOLS) $(if $(shell command -v npm),,npm)
test-lab test-rest: .venv/installed
	$(call need,$(TOOLS))
	tests/lab/build image firmware 6.1
	$(SUDO) setpriv --pdeathsig TERM tests/lab/build lean > /dev/null 2>&1 & \
	$(SUDO) $(BIN)/python -B -m pytest -v -p no:cacheprovider --durations=15 -m '$(MARKS)' $(LAB_TESTS)

# Each exits 1 when it misses a target. docs/performance.md has the method.
bench: .venv/installed
	status=0; $(BIN)/python tests/bench/explain || status=1; $(SUDO) $(BIN)/python tests/bench/scan || status=1; \
	$(SUDO) $(BIN)/python tests/bench/ovn || status=1; exit $$status

# Each writes into dist/. ARCH=arm64 builds for that architecture.
deb: | packages
	$(call need,$(CROSS))
	packaging/build-deb $(ARCH:%=--arch %)

rpm: | packages
	$(call need,rpm $(CROSS))
	packaging/build-rpm $(ARCH:%=--arch %)

image: | packages
	$(call need,mmdebstrap umoci debian-archive-keyring $(CROSS))
	mkdir -p dist
	$(SUDO) packaging/build-image $(ARCH:%=--arch %)

packages:
	@{ python3 -c 'import ensurepip, ssl, tomllib' && echo '#include <stdint.h>' | cc -E -; } > /dev/null 2>&1 || { $(APT) update && $(APT) install -y $(PACKAGES); }

.venv/installed: pyproject.toml offload_checks/tc/native.c | packages
	test -x $(BIN)/python || python3 -m venv .venv
	$(BIN)/python -m pip install -q --retries 10 -e '.[dev]'
	touch $@
