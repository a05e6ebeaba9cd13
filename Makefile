PYTHON ?= python3
CORE := .venv/core
NLP := .venv/paddlenlp
FORMERS := .venv/paddleformers

.PHONY: demo test lint test-core test-stock test-paddlenlp test-paddleformers bench bench-resume bench-pipeline bench-legacy soak record-legacy

demo: $(CORE)/ready
	$(CORE)/bin/python docs/examples/demo.py

test: lint test-core test-stock

lint: $(CORE)/ready
	$(CORE)/bin/ruff check .
	$(CORE)/bin/ruff format --check .
	$(CORE)/bin/mypy
	$(CORE)/bin/lint-imports

test-core: $(CORE)/ready
	$(CORE)/bin/pytest --ignore tests/stock --ignore tests/trainers

test-stock: $(NLP)/ready $(FORMERS)/ready
	$(MAKE) --jobs 2 --output-sync test-paddlenlp test-paddleformers

test-paddlenlp test-paddleformers: test-%: .venv/%/ready
	.venv/$*/bin/pytest tests/stock/test_$*.py tests/stock/test_$*_pipeline.py tests/trainers

bench: $(NLP)/ready
	$(NLP)/bin/python -m tests.benchmarks.loading $(ARGS)

bench-resume: $(NLP)/ready
	$(NLP)/bin/python -m tests.benchmarks.resuming $(ARGS)

bench-pipeline: $(CORE)/ready
	$(CORE)/bin/python -m tests.benchmarks.pipelines $(ARGS)

soak: $(CORE)/ready
	$(CORE)/bin/python -m tests.pipeline.soak $(ARGS)

bench-legacy: $(CORE)/ready
	$(CORE)/bin/python -m tests.benchmarks.legacy $(ARGS)

record-legacy: .venv/paddle2/ready
	.venv/paddle2/bin/python -m tests.legacy.record $(ARGS)

# PaddleNLP and PaddleFormers cannot share an environment.
.venv/%/ready: setup.cfg tests/requirements/%.txt
	$(PYTHON) -m venv .venv/$*
	.venv/$*/bin/pip install --quiet -r tests/requirements/$*.txt
	touch $@
