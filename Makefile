PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: demo test test-slow image-test lint docs

demo: $(READY)
	$(BIN)/ambilm demo --out demo

test: $(READY)
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow"

test-slow: $(READY)
	$(BIN)/pytest -m slow --timeout 3600

image-test: $(READY)
	docker/build-local.sh localhost/ambilm:cpu
	AMBILM_REQUIRE_SLURM=1 AMBILM_TEST_IMAGE=localhost/ambilm:cpu $(BIN)/pytest tests/studies/jobs/test_image.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(READY)
	$(BIN)/python docs/generate.py

$(READY): setup.cfg constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
