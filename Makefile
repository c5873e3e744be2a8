# Needs Python 3.10 or later and Rust. All else is installed under ENVS.
PYTHON ?= python3
ENVS ?= .venv
# Safety-Gymnasium runs on Python 3.10 only.
PYTHON_3_10 ?= 3.10
PYTHON_3_11 ?= 3.11
PYTHON_3_12 ?= 3.12
FUZZ_SECONDS ?= 60
# The others need envs and peers that ask for newer versions.
LOWEST_TESTS ?= tests/storage tests/sampling tests/formats tests/cli tests/collection/test_collect.py tests/collection/test_collector.py
PORTABLE_TESTS ?= tests/storage tests/platforms tests/collection/workers/test_workers.py

MAIN := $(abspath $(ENVS))/main
UV := $(MAIN)/bin/uv
INSTALL = $(UV) pip install --quiet --compile-bytecode --python
export PYO3_PYTHON := $(MAIN)/bin/python

.PHONY: demo docs test test-quick lint build dist test-dist test-lowest test-safety test-mjlab test-lerobot \
	test-replaced test-portable test-windows test-aarch64 bench bench-core fuzz

# Installs only rollstore, its dependencies and matplotlib.
demo: $(UV)
	$(UV) venv --quiet --allow-existing --python $(MAIN)/bin/python $(ENVS)/demo
	@echo "Installing torch and compiling rollstore. The first time, this takes several minutes."
	$(INSTALL) $(ENVS)/demo --reinstall-package rollstore '.[plot]'
	$(ENVS)/demo/bin/python examples/quickstart.py
	$(ENVS)/demo/bin/rollstore info data/quickstart
	$(ENVS)/demo/bin/rollstore plot data/quickstart data/quickstart.png
	@echo "Open $(CURDIR)/data/quickstart.png to compare the policies."

# mkdocstrings reads the source without importing it, so this needs neither torch nor Rust.
docs: $(UV)
	$(UV) venv --quiet --allow-existing --python $(MAIN)/bin/python $(ENVS)/docs
	$(INSTALL) $(ENVS)/docs --group docs
	PATH=$(abspath $(ENVS))/docs/bin:$$PATH NO_MKDOCS_2_WARNING=1 mkdocs build --strict

test: build
	cargo test -p rollstore-core
	$(MAIN)/bin/python -m pytest -n 2 --dist loadfile $(ARGS)

# A part of each area's tests, which takes under two minutes on two cores once the module is built.
test-quick: build
	$(MAIN)/bin/python -m pytest -n 2 --dist loadfile @tests/quick.txt $(ARGS)

lint: build
	cargo fmt --all --check
	cargo fmt --check --manifest-path rust/fuzz/Cargo.toml
	cargo clippy --workspace --all-targets -- -D warnings
	cargo clippy --manifest-path rust/fuzz/Cargo.toml -- -D warnings
	$(MAIN)/bin/ruff check
	$(MAIN)/bin/ruff format --check
	$(MAIN)/bin/lint-imports --no-cache
	$(MAIN)/bin/mypy
	$(MAIN)/bin/mypy --platform win32 --follow-imports silent --cache-dir .mypy_cache/win32 python/rollstore/system.py
	$(MAIN)/bin/python -m mypy.stubtest rollstore._core --mypy-config-file pyproject.toml

$(UV):
	$(PYTHON) -m venv $(MAIN)
	$(MAIN)/bin/python -m pip install --quiet uv

# An editable install, with the native module built for release.
build: $(UV)
	$(INSTALL) $(MAIN) -r pyproject.toml --extra all --group test --group lint --overrides .ci/overrides.txt maturin
	VIRTUAL_ENV=$(MAIN) PATH=$(MAIN)/bin:$$PATH maturin develop --release --uv

# Zig links against glibc 2.17, so the wheel runs on any Linux that torch runs on.
dist: $(UV)
	$(INSTALL) $(MAIN) maturin ziglang
	rm -rf dist
	PATH=$(MAIN)/bin:$$PATH maturin sdist --out dist
	PATH=$(MAIN)/bin:$$PATH maturin build --release --strip --out dist $(if $(filter Linux,$(shell uname)),--zig --compatibility manylinux2014)

test-dist: dist
	.ci/check-install $(UV) $(PYTHON_3_10) dist/*.whl
	.ci/check-install $(UV) 3.13 dist/*.whl
	.ci/check-install $(UV) $(MAIN)/bin/python dist/*.tar.gz
	.ci/check-install $(UV) $(MAIN)/bin/python git+file://$(CURDIR)

# The oldest version of each dependency that pyproject.toml allows.
test-lowest: $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON_3_10) $(ENVS)/lowest
	$(INSTALL) $(MAIN) maturin
	$(MAIN)/bin/maturin build --release --out target/lowest
	$(INSTALL) $(ENVS)/lowest --resolution lowest-direct -r pyproject.toml --extra formats --extra plot
	$(INSTALL) $(ENVS)/lowest --reinstall-package rollstore psutil pytest pytest-timeout target/lowest/*.whl
	$(ENVS)/lowest/bin/python -m pytest $(LOWEST_TESTS)

# The code for macOS, on Linux.
test-portable: build
	cargo clippy --workspace --all-targets --features portable -- -D warnings
	cargo test -p rollstore-core --lib --features portable
	$(MAIN)/bin/maturin build --release --features portable --compatibility off --out $(ENVS)/portable/dist
	$(INSTALL) $(MAIN) --no-deps --reinstall --target $(ENVS)/portable $(ENVS)/portable/dist/*.whl
	PYTHONPATH=$(abspath $(ENVS))/portable $(MAIN)/bin/python -m pytest -n 2 --dist loadfile $(PORTABLE_TESTS)

test-windows: build
	ENVS=$(abspath $(ENVS)) UV=$(UV) .ci/cross/windows $(or $(ARGS),@tests/platforms/core.txt)

test-aarch64: build
	ENVS=$(abspath $(ENVS)) UV=$(UV) .ci/cross/aarch64 $(or $(ARGS),tests/release)

test-safety: $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON_3_10) $(ENVS)/safety
	$(INSTALL) $(MAIN) maturin
	$(MAIN)/bin/maturin build --release --out target/safety
	$(INSTALL) $(ENVS)/safety --reinstall-package rollstore safety-gymnasium==1.0.0 gym==0.25.2 pytest pytest-timeout target/safety/*.whl
	$(ENVS)/safety/bin/python -m pytest tests/safety tests/compat/test_compat_safety.py

test-mjlab: $(UV)
	$(UV) venv --quiet --allow-existing --python $(MAIN)/bin/python $(ENVS)/mjlab
	$(INSTALL) $(MAIN) maturin
	$(MAIN)/bin/maturin build --release --out target/mjlab
	$(INSTALL) $(ENVS)/mjlab --reinstall-package rollstore mjlab==1.6.1 pytest pytest-timeout target/mjlab/*.whl
	WANDB_MODE=disabled $(ENVS)/mjlab/bin/python -m pytest tests/mjlab/test_mjlab.py

# LeRobot needs Python 3.12 and an older torch, and its torchcodec needs the system's FFmpeg.
LEROBOT := $(abspath $(ENVS))/lerobot

$(LEROBOT): | $(UV)
	$(UV) venv --quiet --python $(PYTHON_3_12) $(LEROBOT)
	$(INSTALL) $(LEROBOT) 'lerobot[dataset]==0.6.1' pytest pytest-timeout || { rm -rf $(LEROBOT); exit 1; }

test-lerobot: build $(LEROBOT)
	$(INSTALL) $(LEROBOT) -r pyproject.toml
	PYTHONPATH=$(CURDIR)/python $(LEROBOT)/bin/python -m pytest tests/lerobot/test_real_lerobot.py

# The four projects that rollstore.compat stands in for. Their pins conflict, so each has an environment.
PYTHON_omnisafe = $(PYTHON_3_10)
PACKAGES_omnisafe = omnisafe==0.5.0 safety-gymnasium==1.0.0
PACKAGES_ding = DI-engine==0.5.3 'setuptools<80'
# OpenRL imports a wrapper that Gymnasium 1 lacks, and PettingZoo, and its parser fails on jsonargparse 5.
PACKAGES_openrl = openrl==0.2.0 gymnasium==0.29.1 'numpy<2' pettingzoo==1.24.3 jsonargparse==4.25.0
# pyqlib's DQN cannot be constructed on the older Tianshou that it would get.
PACKAGES_qlib = 'pyqlib[rl]==0.9.7' tianshou==0.4.10 gym==0.26.2

test-replaced: test-replaced-omnisafe test-replaced-ding test-replaced-openrl test-replaced-qlib

test-replaced-%: build
	$(UV) venv --quiet --allow-existing --python $(or $(PYTHON_$*),$(PYTHON_3_11)) $(ENVS)/$*
	$(INSTALL) $(ENVS)/$* -r pyproject.toml pytest pytest-timeout $(PACKAGES_$*)
	PYTHONPATH=$(CURDIR)/python $(ENVS)/$*/bin/python -m pytest tests/replaced/test_real_$*.py $(ARGS)

bench: build $(LEROBOT)
	$(UV) venv --quiet --allow-existing --python $(MAIN)/bin/python $(ENVS)/bench
	$(INSTALL) $(ENVS)/bench -r benches/requirements.txt --overrides benches/overrides.txt
	PYTHONPATH=$(CURDIR)/python $(ENVS)/bench/bin/python -m benches $(ARGS)

bench-core:
	cargo bench -p rollstore-core

# Needs nightly Rust and `cargo install cargo-fuzz`.
fuzz:
	mkdir -p rust/fuzz/corpus/parsers
	cp tests/data/rollstore/version-1/lz4/*.index tests/data/rollstore/version-1/lz4/dataset.json rust/fuzz/corpus/parsers
	for target in parsers dataset; do \
		cargo +nightly fuzz run --fuzz-dir rust/fuzz $$target -- -max_total_time=$(FUZZ_SECONDS) || exit; \
	done
