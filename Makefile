PYTHON ?= python3
CORE := .venv/core
NLP := .venv/paddlenlp
FORMERS := .venv/paddleformers

.PHONY: demo test lint test-core test-stock bench

demo: $(CORE)/ready
	$(CORE)/bin/python docs/examples/demo.py

test: lint test-core test-stock

lint: $(CORE)/ready
	$(CORE)/bin/ruff check .
	$(CORE)/bin/ruff format --check .
	$(CORE)/bin/mypy
	$(CORE)/bin/lint-imports

test-core: $(CORE)/ready
	$(CORE)/bin/pytest --ignore tests/stock

test-stock: $(NLP)/ready $(FORMERS)/ready
	$(NLP)/bin/pytest tests/stock/test_paddlenlp.py
	$(FORMERS)/bin/pytest tests/stock/test_paddleformers.py

bench: $(NLP)/ready
	$(NLP)/bin/python -m tests.benchmarks.loading $(ARGS)

# PaddleNLP and PaddleFormers cannot share an environment.
.venv/%/ready: setup.cfg tests/requirements/%.txt
	$(PYTHON) -m venv .venv/$*
	.venv/$*/bin/pip install --quiet -r tests/requirements/$*.txt
	touch $@
