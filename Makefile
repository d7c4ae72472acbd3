PYTHON ?= python3
BIN := .venv/bin
# The oldest Triton that fuselane supports. It goes beside the one that torch brings, and PYTHONPATH picks it.
OLD_TRITON := .venv/triton-3.6
OLD_RUNTIME := .venv/onnxruntime-1.24
# Each worker has a core, so more threads would only wait for each other.
WORKERS := OMP_NUM_THREADS=1
PYTEST := -m pytest -q -n logical --maxprocesses 16 --dist worksteal
INTERPRETED := -m "not gpu" -k "interpreter or kernels" tests/kernels

.PHONY: demo test lint test-targets test-cpu test-interpreter test-old-triton test-old-onnxruntime test-gpu test-memcheck
.NOTPARALLEL:

demo: .venv/.installed
	$(BIN)/fuselane generate HuggingFaceTB/SmolLM2-135M-Instruct --chat --max-new-tokens 64 \
		-p "What is the capital of France?" \
		-p "Write a Python function that reverses a string." \
		-p "I have eggs, flour, milk and half an hour before my guests arrive. Suggest one thing that I could cook."

test: lint test-interpreter test-old-triton test-old-onnxruntime test-cpu test-targets

lint: .venv/.installed-extras
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# This also compiles every kernel for the H100, which needs no GPU.
test-cpu: .venv/.installed-extras
	$(WORKERS) $(BIN)/python $(PYTEST) -m "not gpu"

test-targets: .venv/.installed-extras
	$(WORKERS) $(BIN)/fuselane compile --target all

test-interpreter: .venv/.installed-extras
	TRITON_INTERPRET=1 $(WORKERS) $(BIN)/python $(PYTEST) $(INTERPRETED) tests/ops

test-old-triton: .venv/.installed-extras $(OLD_TRITON)/.installed
	PYTHONPATH=$(CURDIR)/$(OLD_TRITON) TRITON_INTERPRET=1 $(WORKERS) $(BIN)/python $(PYTEST) $(INTERPRETED) tests/ops/test_options.py
	PYTHONPATH=$(CURDIR)/$(OLD_TRITON) $(WORKERS) $(BIN)/python $(PYTEST) tests/kernels

test-old-onnxruntime: .venv/.installed-extras $(OLD_RUNTIME)/.installed
	PYTHONPATH=$(CURDIR)/$(OLD_RUNTIME) $(WORKERS) $(BIN)/python $(PYTEST) -m "not gpu" tests/onnx

# Installs nothing: it needs torch, transformers, pytest, pytest-xdist and hypothesis in $(PYTHON).
test-gpu:
	$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('torch finds no GPU')"
	HF_HUB_OFFLINE=1 $(WORKERS) $(PYTHON) $(PYTEST) -m gpu

# Also needs NVIDIA's compute-sanitizer. Without torch's pool, each tensor is an allocation whose edges it can see.
# API errors are left out, since Triton 3.9 tries a call that may fail whenever it loads a large kernel.
test-memcheck:
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 $(WORKERS) compute-sanitizer --tool memcheck --error-exitcode 1 --report-api-errors no \
		--target-processes all --kernel-name 'regex=^_[a-z]' $(PYTHON) -m pytest -q -n 4 -m gpu tests/ops \
		-k "not torch and (stay_inside or outside_every or empty_sequences or strides or options_together)"

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --editable .
	touch $@

.venv/.installed-extras: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --editable ".[bench,eval,onnx,dev]"
	touch .venv/.installed $@

$(OLD_TRITON)/.installed: | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --no-deps --upgrade --target $(OLD_TRITON) "triton==3.6.*"
	touch $@

$(OLD_RUNTIME)/.installed: | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --no-deps --upgrade --target $(OLD_RUNTIME) "onnxruntime==1.24.*"
	touch $@
