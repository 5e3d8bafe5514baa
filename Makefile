# Needs Rust, Python 3.11 or later, and make. Everything else is installed into .venv and target.

PYTHON ?= python3
PYTHONS ?= $(patsubst %,build/python-%/bin/python,3.11 3.15)
PROFILE = release
CORE_TESTS = checkpointer keeping registry store values
OLDEST_TESTS = tests/trainers $(patsubst %,tests/hooks/test_hook_%.py,transformers peft lightning) \
	$(patsubst %,'tests/ecosystem/test_unedited.py::test_random_kills_change_nothing[%]',trainer lightning)
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python
ARM = aarch64-unknown-linux-gnu
# The simulations and the runs of 500 saves are left out, since they are slow under an emulator.
ARM_TESTS = --lib --test engine --test formats -- --skip space::when_
GLIBC = 2.28
WHEEL = $(BIN)/maturin build --locked --release --zig --compatibility manylinux_$(subst .,_,$(GLIBC)) --out dist
EMULATOR = $(CURDIR)/build/tools/bin/qemu-execve-aarch64 -cpu neoverse-n1 \
	-L $(CURDIR)/build/tools/aarch64-conda-linux-gnu/sysroot
ARM_PYTHON = build/arm-python/bin/emulated-python

# Installs the packages $(2) from conda-forge into build/$(1). $(3) is a hint for those who lack micromamba.
conda = command -v micromamba >/dev/null || { echo "micromamba is needed to fetch $(2). $(3)"; exit 1; }; \
	micromamba create --yes --quiet --prefix $(CURDIR)/build/$(1) -c conda-forge $(2)

# The tests start hundreds of Pythons, and each would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

# The tests of buckets look for their servers here too.
export PATH := $(PATH):$(CURDIR)/build/minio/bin:$(CURDIR)/build/azurite/node_modules/.bin

.PHONY: demo quick test ecosystem oldest servers minio azurite soak bench docs dist arm packages rust-for-arm lint install lock

demo: .venv/.demo install
	$(BIN)/python examples/demo.py

# This build checks overflows and assertions, and shares its work with the Rust tests.
test: PROFILE = dev
test: lint install servers
	cargo test --locked --workspace --exclude tensorkeep-python
	$(BIN)/pytest --numprocesses 3 --dist worksteal

# For the inner loop. Python runs from the source tree, so an edit there needs no build.
quick: .venv/.test
	cargo test --locked -p tensorkeep --lib --test engine
	VIRTUAL_ENV=$(CURDIR)/.venv $(BIN)/maturin develop --quiet --locked --uv --skip-install
	PYTHONPATH=$(CURDIR)/python $(BIN)/pytest --quiet --numprocesses 2 -m 'not slow' $(addprefix tests/,$(CORE_TESTS))

# Real libraries, killed and resumed, and the drills that are too slow for every change.
ecosystem: PROFILE = dev
ecosystem: .venv/.ecosystem install oldest servers
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m ecosystem

# The trainers' tests again, with the oldest supported libraries ahead of the others on the path.
# The newer hub library is still installed, and names a pytest plug-in that the older one lacks.
# Transformers 4 would import TensorFlow, and refuse its Keras.
oldest: PROFILE = dev
oldest: .venv/.ecosystem .venv/oldest install
	USE_TF=0 USE_FLAX=0 PYTHONPATH=$(CURDIR)/.venv/oldest $(BIN)/pytest --numprocesses 2 --dist worksteal -m '' \
		-p no:huggingface_hub $(OLDEST_TESTS)

servers: minio azurite

# Without micromamba this does nothing, and the S3 tests are skipped.
minio:
	@command -v minio >/dev/null || ! command -v micromamba >/dev/null \
		|| micromamba create --yes --quiet --prefix $(CURDIR)/build/minio -c conda-forge minio-server

# Without npm this does nothing, and the Azure tests are skipped.
azurite:
	@command -v azurite-blob >/dev/null || ! command -v npm >/dev/null \
		|| npm install --silent --no-audit --no-fund --ignore-scripts --prefix $(CURDIR)/build/azurite azurite@3.35.0

soak: .venv/.test install servers
	TENSORKEEP_SOAK=1 cargo test --locked --release -p tensorkeep --test simulation -- --nocapture --test-threads 1
	TENSORKEEP_SOAK=1 $(BIN)/pytest --capture no tests/endurance tests/writing tests/keeping tests/gpu
	TENSORKEEP_SOAK=1 $(BIN)/pytest -m '' tests/s3
	$(BIN)/python tests/endurance/mutants.py

dist arm: export PATH := $(CURDIR)/build/rust/bin:$(abspath $(BIN)):$(PATH)
dist arm: export CARGO_TARGET_DIR := $(CURDIR)/build/packages

# What a release consists of on Linux. Zig compiles the C and links against an old glibc, for either processor.
dist: .venv/.packages rust-for-arm
	rm -rf dist
	$(WHEEL) --target $(ARM)
	$(WHEEL) --target x86_64-unknown-linux-gnu
	$(BIN)/maturin sdist --out dist

# The engine's tests, compiled for ARM and run by an emulator.
arm: .venv/.packages rust-for-arm build/tools/.done
	CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER='$(EMULATOR)' PROPTEST_CASES=24 \
		$(BIN)/cargo-zigbuild test --locked --target $(ARM).$(GLIBC) -p tensorkeep $(ARM_TESTS)

packages: build/tools/.done $(ARM_PYTHON) $(filter build/%,$(PYTHONS)) dist arm
	PATH="$(CURDIR)/build/tools/bin:$$PATH" actionlint .github/workflows/*.yml
	$(BIN)/python tests/packages.py --arm-python $(ARM_PYTHON) $(PYTHONS)

# A standard library fits only its own compiler, so without rustup's, both come from conda-forge.
rust-for-arm:
	@test "$$(uname -sm)" = "Linux x86_64" || { echo "This target needs Linux on x86-64."; exit 1; }
	@test -d "$$(rustc --print target-libdir --target $(ARM))" || { \
		$(call conda,rust,rust=1.94.0 rust-std-$(ARM),Install it or run: rustup target add $(ARM)); }

build/tools/.done:
	@$(call conda,tools,actionlint shellcheck qemu-execve-aarch64 sysroot_linux-aarch64=$(GLIBC))
	touch $@

build/python-%/bin/python:
	@$(call conda,python-$*,python=$* pip)

# Python takes this script for its own executable, so pip, environments and child processes all go through the emulator.
$(ARM_PYTHON):
	@$(call conda,arm-python,--platform linux-aarch64 python=3.12 pip)
	printf '#!/bin/sh\nexec %s -0 "$$0" %s "$$@"\n' '$(EMULATOR)' $(CURDIR)/$(@D)/python > $@
	chmod +x $@

bench: .venv/.bench .venv/.peers install servers
	$(BIN)/python benchmarks/run.py $(PARTS)

# Regenerates the two references, and builds the manual into build/site. `.venv/bin/mkdocs serve` shows it.
docs: PROFILE = dev
docs: .venv/.docs install
	$(BIN)/python tools/api_reference.py > build/api.md
	$(BIN)/python tools/cli_reference.py > build/cli.md
	mv build/api.md build/cli.md docs/reference/
	$(BIN)/mkdocs build

lint: .venv/.test
	cargo fmt --check
	PYO3_PYTHON=$(CURDIR)/$(BIN)/python cargo clippy --locked --workspace --all-targets -- -D warnings
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy

# The tests, the demo and the benchmark all run against the wheel, as a user's code would.
install: .venv/.demo
	rm -rf build/wheel
	$(BIN)/maturin build --quiet --locked --profile $(PROFILE) --interpreter $(BIN)/python --out build/wheel
	$(INSTALL) --reinstall build/wheel/*.whl

lock: $(BIN)/uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
		--group test --group ecosystem --group docs --group bench --group peers --group packages \
		--output-file requirements/lock.txt

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv==0.13.15

.venv/oldest: requirements/oldest.txt | $(BIN)/uv
	rm -rf $@ $@.partial
	$(INSTALL) --no-deps --target $@.partial --requirement $<
	mv $@.partial $@

# One stamp for each dependency group of pyproject.toml.
.venv/.%: requirements/lock.txt | $(BIN)/uv
	$(INSTALL) --constraint requirements/lock.txt --group $*
	touch $@
