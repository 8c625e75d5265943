PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
OLDEST ?= .venv-oldest
# The simulated GPU needs a CUDA 13 wheel of torch. For other versions, give both of these.
CUDA ?= .venv-cuda
CUDA_VERSIONS ?= torch==2.14.1 megatron-core==0.16.1
SIMULATED_PYTEST = AMBILM_TEST_GPUS=1 $(CUDA)/bin/python -m simulator $(CUDA)/bin/pytest tests/cuda
# Beside the end-to-end test, these reach every dependency that it does not. OLDEST_TESTS=tests runs all.
OLDEST_TESTS ?= tests/evaluation/benchmarks/test_harness.py tests/finetuning/test_metrics.py tests/io \
	tests/pipelines/corpus tests/pipelines/prepare tests/pipelines/readers tests/studies/report tests/test_interface.py \
	tests/exporting/test_imported.py tests/runs/test_mlflow_store.py
# The compatibility tests hold the scripts of stored jobs, which are not ours to change.
SHELL_FILES = .ci/run $(shell find ambilm benchmarks deploy docker simulator tests -name '*.sh' -not -path 'tests/compatibility/*')

.PHONY: demo test test-system test-slow test-cuda test-cuda-slow test-oldest gpu-check image-test lint docs

demo: $(READY)
	$(BIN)/ambilm demo --out demo

test: $(READY)
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow and not system"

test-system: $(READY)
	$(BIN)/pytest -n 2 --dist loadfile -m "system and not slow"

test-slow: $(READY)
	$(BIN)/pytest -m slow --timeout 3600

test-cuda: $(CUDA)/.installed
	$(SIMULATED_PYTEST) -n 2 --dist loadfile -m "not slow"

test-cuda-slow: $(CUDA)/.installed
	$(SIMULATED_PYTEST) -m slow --timeout 3600 -rP --show-capture=stdout

test-oldest: $(OLDEST)/.installed
	$(OLDEST)/bin/pytest tests/test_end_to_end.py
	$(OLDEST)/bin/pytest -m "not slow" $(OLDEST_TESTS)

# PARTS="kernels resume" runs only those.
gpu-check: $(READY)
	$(BIN)/python benchmarks/gpu_check.py $(PARTS)

image-test: $(READY)
	docker/build-local.sh localhost/ambilm:cpu
	AMBILM_REQUIRE_SLURM=1 AMBILM_TEST_IMAGE=localhost/ambilm:cpu $(BIN)/pytest tests/studies/jobs/test_image.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	shellcheck $(SHELL_FILES)

docs: $(READY)
	$(BIN)/python docs/generate.py

$(READY): setup.cfg constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

$(CUDA)/.installed: setup.cfg constraints.txt
	test -x $(CUDA)/bin/python || $(PYTHON) -m venv $(CUDA)
	grep -vE '^(torch|megatron-core)==' constraints.txt > $(CUDA)/constraints.txt
	$(CUDA)/bin/pip install --quiet --constraint $(CUDA)/constraints.txt $(CUDA_VERSIONS) --editable '.[zeroshot]' \
		hypothesis psutil pytest pytest-timeout pytest-xdist
	touch $@

# Each `name>=floor` in setup.cfg becomes `name==floor`, or the release that a prerelease floor leads to.
# pip would search for many minutes for a boto3 that suits them.
$(OLDEST)/.installed: setup.cfg
	test -x $(OLDEST)/bin/python || $(PYTHON) -m venv $(OLDEST)
	sed -nE 's/a0,/,/; s/^ +([^ ]+)>=([^,]+).*/\1==\2/p' setup.cfg > $(OLDEST)/floors.txt
	$(OLDEST)/bin/pip install --quiet uv
	$(OLDEST)/bin/uv pip install --quiet --compile-bytecode --python $(OLDEST) \
		--constraint $(OLDEST)/floors.txt --editable '.[dev]'
	touch $@
