# Each target sets up .venv first. To use an interpreter that has the dependencies already, as on
# a machine with no network, name it:  make test PYTHON=python3

TORCH ?= torch==2.13.0
FRAMEWORKS ?= megatron megatron_gpt torchtitan torchtitan_trainer trl lightning vllm sglang
FRAMEWORK_PYTHON ?= python3.12
CUDA_SOURCES := $(wildcard src/moe_comm/csrc/* tests/support/*_network/*)

ifeq ($(origin PYTHON), undefined)
PYTHON := .venv/bin/python
SETUP := .venv/.ready
endif

export PYTHONPATH := $(CURDIR)/src$(if $(PYTHONPATH),:$(PYTHONPATH))
CLANG_FORMAT = $(PYTHON) -c 'import clang_format; clang_format.clang_format()'

.PHONY: demo test test-quick test-shapes test-remote time-remote test-frameworks install-check lint format

demo: $(SETUP)
	$(PYTHON) -m moe_comm demo $(ARGS)

test: $(SETUP)
	$(PYTHON) -m pytest $(ARGS)

test-quick: $(SETUP)
	$(PYTHON) -m pytest -m quick $(ARGS)

test-shapes: $(SETUP)
	PYTHONPATH=tests:$$PYTHONPATH $(PYTHON) -m support.sweep $(ARGS)

test-remote: $(SETUP)
	MOE_COMM_TEST_REMOTE=1 $(PYTHON) -m pytest -m quick $(ARGS)

time-remote: $(SETUP)
	PYTHONPATH=tests:benchmarks:$$PYTHONPATH $(PYTHON) -m support.slow_network $(ARGS)

# Each framework gets new processes, since importing one changes PyTorch's state.
test-frameworks: .frameworks/.ready
	for name in $(FRAMEWORKS); do \
		.frameworks/bin/python -m pytest -n0 tests/frameworks/test_$$name.py $(ARGS) || exit; \
	done

install-check:
	TORCH='$(TORCH)' .ci/install

lint: $(SETUP)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(PYTHON) -c 'from importlinter.cli import lint_imports_command as run; run()' --no-cache
	$(CLANG_FORMAT) --dry-run --Werror $(CUDA_SOURCES)

format: $(SETUP)
	$(PYTHON) -m ruff format .
	$(CLANG_FORMAT) -i $(CUDA_SOURCES)

# PyTorch's CUDA builds bring NVSHMEM. Beside a CPU build it is added for the compile checks.
.venv/.ready: pyproject.toml
	python3 -m venv .venv
	$(PYTHON) -m pip install --quiet '$(TORCH)' --editable '.[test,lint]'
	cuda=$$(nvcc --version 2>/dev/null | sed -n 's/.*release \(1[23]\)\..*/\1/p'); \
	if [ -n "$$cuda" ] && ! $(PYTHON) -c 'import nvidia.nvshmem' 2>/dev/null; then \
		$(PYTHON) -m pip install --quiet "nvidia-nvshmem-cu$$cuda"; \
	fi
	touch $@

.frameworks/.ready: tests/frameworks/requirements.txt
	$(FRAMEWORK_PYTHON) -m venv .frameworks
	.frameworks/bin/python -m pip install --quiet --requirement $< --editable .
	.frameworks/bin/python -m pip install --quiet --no-deps torchtitan==0.5.0 vllm==0.36.0 sglang==1.0.1
	touch $@
