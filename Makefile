PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST_FLAGS ?= -q -n 3 --dist loadfile
# These need no browser or Hub, and skip what needs torch, so they run on every Python.
KERNEL_TESTS := tests --ignore tests/integration --ignore tests/benchmarks
# The main job, which is quick enough to repeat on conda's Python in CI.
CORE_TESTS := tests/supervisor/test_catching.py tests/supervisor/test_children.py tests/supervisor/test_hangs.py \
	tests/supervisor/test_sigterm.py tests/recovery/test_rollback.py tests/recovery/test_threads.py \
	tests/checkpoint/test_leaving.py tests/checkpoint/test_progress.py tests/test_portability.py
# What depends on the versions of ipykernel and IPython, widgets and the debugger included.
JUPYTER_TESTS := tests/supervisor/test_catching.py tests/supervisor/test_protocol.py tests/recovery/test_rollback.py \
	tests/supervisor/test_debug_session.py tests/supervisor/test_being_seen.py tests/checkpoint/test_leaving.py
CONDA_PYTHON ?= 3.14
GPU_PYTHON_VERSION ?= 3.11
GPU_PACKAGES = pytest pytest-timeout psutil $$(sed -n '/^install_requires/,/^$$/ s/^  *\([a-z_]*\)>=.*/\1/p' setup.cfg)
OTHER_PYTHONS ?= python3.12 python3.13 python3.14

# The tests start hundreds of kernels, which must not each compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: lab test gpu-wheels test-gpu lint bench test-oldest test-versions test-conda test-glibc test-vm

lab: $(VENV)/.lab
	$(BIN)/jupyter lab --allow-root notebooks/tour.ipynb $(LAB_FLAGS)

test: $(VENV)/.dev .tools/.proxy
	$(BIN)/python -m pytest $(PYTEST_FLAGS)

# For a GPU machine with no network: run this beforehand, for that machine's Python, and take .tools/wheels along.
gpu-wheels: $(VENV)/.dev
	$(BIN)/python -m pip download --quiet --only-binary :all: --python-version $(GPU_PYTHON_VERSION) \
		--dest .tools/wheels $(GPU_PACKAGES)

# The tests that otherwise run on a stand-in device. $(PYTHON) needs a CUDA build of torch, and is left as it is.
test-gpu:
	$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('torch finds no GPU here.')"
	test -d .tools/gpu/site-packages || $(PYTHON) -m pip install --quiet --target .tools/gpu/site-packages \
		$(if $(wildcard .tools/wheels),--no-index --find-links .tools/wheels) $(GPU_PACKAGES)
	PATH=$$(dirname $$(command -v $(PYTHON))):$$PATH PYTHONPATH=$(CURDIR)/kernel:$(CURDIR)/.tools/gpu/site-packages \
		SAFE_TORCH_TEST_DEVICE=cuda $(PYTHON) -m pytest -q --durations=5 tests/recovery/test_gpu.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/.dev
	PYTHONPATH=tests $(BIN)/python -m benchmarks $(GROUPS)

test-oldest: .venv-oldest/.test
	.venv-oldest/bin/python -m pytest $(PYTEST_FLAGS) $(JUPYTER_TESTS)

test-versions: .venv-oldest/.test
	.venv-oldest/bin/python -m pytest $(PYTEST_FLAGS) $(KERNEL_TESTS)
	@set -e; skipped=; for name in $(OTHER_PYTHONS); do \
		version=$${name##*python}; \
		if python=$$(PYENV_VERSION=$$version $$name -c 'import sys; print(sys.executable)' 2>/dev/null); then :; \
		elif command -v micromamba >/dev/null; then \
			$(MAKE) .venv-conda$$version/.test; python=.venv-conda$$version/bin/python; \
		else skipped="$$skipped $$name"; continue; fi; \
		echo "Testing on $$python"; \
		$(BIN)/uv venv --quiet --clear --python $$python .venv-other; \
		$(BIN)/uv pip install --quiet --compile-bytecode --python .venv-other --editable '.[test]'; \
		.venv-other/bin/python -m pytest $(PYTEST_FLAGS) $(KERNEL_TESTS); \
	done; \
	if [ -n "$$skipped" ]; then echo "SKIPPED$$skipped: not on PATH, not in pyenv, and there is no micromamba."; fi

test-glibc: $(VENV)/.dev
	UV=$(BIN)/uv tests/on-newest-glibc $(PYTEST_FLAGS) $(CORE_TESTS) tests/checkpoint

test-vm: $(VENV)/.dev
	PYTHON=$(BIN)/python UV=$(BIN)/uv tests/vm/run $(MACHINES)

test-conda:
	@if command -v micromamba >/dev/null; then \
		$(MAKE) .venv-conda$(CONDA_PYTHON)/.test && \
		.venv-conda$(CONDA_PYTHON)/bin/python -m pytest $(PYTEST_FLAGS) $(CORE_TESTS); \
	else echo "Skipped the tests on conda's Python: micromamba is not installed."; fi

# Every dependency at the floor that setup.cfg gives it.
.venv-oldest/.test: setup.cfg | $(VENV)/.dev
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(@D) --editable '.[test]' $$(sed -n \
		'/^install_requires/,/^$$/ s/^ *\([a-z_]*\)>=\([0-9.]*\).*/\1==\2/p' setup.cfg)
	touch $@

.venv-conda%/.test: setup.cfg
	micromamba create --quiet --yes --prefix $(CURDIR)/$(@D) --channel conda-forge python=$* pip
	$(@D)/bin/python -m pip install --quiet --editable '.[test]'
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# An editable install skips data files, so the kernelspec is installed by our own command.
$(VENV)/.lab $(VENV)/.dev: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$(subst .,,$(@F))]'
	$(BIN)/safe-torch install --sys-prefix
	touch $@

# Without npm, the JupyterHub test is skipped.
.tools/.proxy:
	if command -v npm >/dev/null; then npm install --silent --prefix .tools configurable-http-proxy@4 && touch $@; fi
