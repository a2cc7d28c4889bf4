# Environments live outside the checkout, because torch is several GB and clones can share it.
ENVS ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/shmstream-dev
PYTHON ?= python3
UV := $(ENVS)/tools/bin/uv
DEV := $(ENVS)/dev/bin

.PHONY: demo quick test test-oldest test-conda soak bench gpu chart dist fixtures lint format

demo: env-dev
	$(DEV)/python examples/demo.py

quick: env-dev
	$(DEV)/python -m pytest -n 2 --timeout 300 --quick $(ARGS)

test: env-dev
	cargo test --locked --package shmstream-core
	$(DEV)/python -m pytest -n 2 --timeout 300 $(ARGS)

# shmstream relies on private parts of DataLoader, so those tests also run on the oldest torch.
# Composer runs only there.
test-oldest: env-oldest
	$(ENVS)/oldest/bin/python -m pytest -n 2 --timeout 300 \
		tests/test_dataloader.py tests/test_epochs.py tests/test_loader.py tests/test_formats.py \
		tests/test_workers.py tests/test_ragged.py tests/test_composer.py

# conda-forge's Python is built for an old C library, and lacks calls such as os.memfd_create.
# The extension suits any Python, so this environment imports the one that env-dev builds.
test-conda: env-dev $(ENVS)/conda
	$(UV) pip install --quiet --compile-bytecode --python $(ENVS)/conda/bin/python --group test
	echo $(CURDIR)/python > $(ENVS)/conda/lib/python3.11/site-packages/shmstream.pth
	$(ENVS)/conda/bin/python -m pytest -n 2 --timeout 300 \
		tests/test_dataloader.py tests/test_epochs.py tests/test_loader.py tests/test_workers.py $(ARGS)

# The survival tests at their full counts. SEED=1 and so on vary their random choices.
soak: env-dev
	SOAK=1 $(DEV)/python -m pytest --timeout 900 -vs --durations 0 \
		tests/test_survival.py tests/test_survival_memory.py tests/test_scenarios_jobs.py \
		tests/test_combinations.py $(ARGS)

bench: env-bench
	$(ENVS)/bench/bin/python -m pytest benches -vs -rs $(ARGS)

gpu: env-dev env-bench
	$(DEV)/python -c "import torch; assert torch.cuda.is_available(), 'PyTorch finds no GPU'"
	$(DEV)/python -m pytest --timeout 300 tests/test_gpu.py
	$(ENVS)/bench/bin/python -m pytest benches/test_gpu.py -vs -rs

chart: env-bench
	$(ENVS)/bench/bin/python benches/chart.py

# The check's own environment has torch and no editable shmstream. It installs the last commit.
dist: env-dev
	rm -rf dist
	$(DEV)/maturin build --release --locked --out dist
	$(DEV)/maturin sdist --out dist
	$(UV) venv --quiet --clear --python $(ENVS)/tools/bin/python $(ENVS)/dist
	$(UV) pip install --quiet --python $(ENVS)/dist/bin/python numpy pip torch
	for source in dist/*.whl dist/*.tar.gz git+file://$(CURDIR); do \
		CARGO_TARGET_DIR=$${CARGO_TARGET_DIR:-$(CURDIR)/target} $(ENVS)/dist/bin/pip install --quiet \
			--no-deps --no-cache-dir --force-reinstall $$source && \
		$(ENVS)/dist/bin/python -P tests/quick_start.py || exit; \
	done

# Rewrites tests/fixtures with MosaicML's writer, and has its reader check shmstream's output.
fixtures: env-bench
	$(ENVS)/bench/bin/python tests/write_fixtures.py

lint: env-dev
	cargo fmt --check
	PYO3_PYTHON=$(DEV)/python cargo clippy --locked --workspace --all-targets -- -D warnings
	$(DEV)/ruff format --check
	$(DEV)/ruff check
	$(DEV)/mypy
	$(DEV)/python -m mypy.stubtest shmstream._native

format: env-dev
	cargo fmt
	$(DEV)/ruff check --fix-only
	$(DEV)/ruff format

$(UV):
	$(PYTHON) -m venv $(ENVS)/tools
	$(ENVS)/tools/bin/pip install --quiet uv

$(ENVS)/conda-python:
	micromamba create --quiet --yes --prefix $@ --channel conda-forge python=3.11

$(ENVS)/conda: | $(ENVS)/conda-python $(UV)
	$(UV) venv --quiet --python $(ENVS)/conda-python/bin/python $@

# Installs a dependency group of pyproject.toml, and a release build of this checkout.
env-%: | $(UV)
	@test -d $(ENVS)/$* || $(UV) venv --quiet --python $(ENVS)/tools/bin/python $(ENVS)/$*
	$(UV) pip install --quiet --compile-bytecode --python $(ENVS)/$*/bin/python --group $*
	PATH="$(ENVS)/$*/bin:$$PATH" $(UV) pip install --quiet --python $(ENVS)/$*/bin/python \
		--no-deps --no-build-isolation --reinstall-package shmstream --editable .
