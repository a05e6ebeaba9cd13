PYTHON ?= python3
CORE := .venv/core
NLP := .venv/paddlenlp
FORMERS := .venv/paddleformers

# A target for each folder of core tests, so that they fill the cores beside the two long suites.
FOLDERS := $(filter-out stock trainers,$(sort $(patsubst tests/%/,%,$(dir $(wildcard tests/*/test_*.py)))))
CORE_TESTS := test-top $(addprefix test-in-,$(FOLDERS))
QUICK := tests/checker tests/checkpoint/test_bad_input.py tests/checkpoint/test_plan.py
QUICK += tests/checkpoint/test_stock_checkpoints.py tests/checkpoint/test_targets.py tests/cli/test_plan.py
QUICK += tests/pipeline/test_one_process.py tests/rng/test_files.py tests/rng/test_snapshot.py
QUICK += tests/test_docs.py tests/training/test_latest.py tests/training/test_resume.py
QUICK += --deselect tests/checker/test_against_paddle.py

.PHONY: demo test test-quick lint test-core $(CORE_TESTS)
.PHONY: test-stock test-paddlenlp test-paddleformers
.PHONY: test-installed soak record-legacy bench bench-resume bench-pipeline bench-legacy bench-checker

# The tests start hundreds of processes, and each would compile the packages again.
unexport PYTHONDONTWRITEBYTECODE

demo: $(CORE)/ready
	@$(CORE)/bin/python docs/examples/demo.py

# Three at once keep two cores busy, since ranks often wait for each other.
test: $(CORE)/ready
	$(MAKE) --jobs 3 --keep-going --output-sync test-paddlenlp test-paddleformers $(CORE_TESTS) lint

test-quick: $(CORE)/ready
	$(CORE)/bin/pytest $(QUICK)

lint: $(CORE)/ready
	$(CORE)/bin/ruff check .
	$(CORE)/bin/ruff format --check .
	$(CORE)/bin/mypy
	$(CORE)/bin/lint-imports

test-core: $(CORE)/ready
	$(MAKE) --jobs 2 --output-sync $(CORE_TESTS)

test-top: $(CORE)/ready
	$(CORE)/bin/pytest tests/test_*.py

$(addprefix test-in-,$(FOLDERS)): test-in-%: $(CORE)/ready
	$(CORE)/bin/pytest tests/$*

test-installed: $(CORE)/ready
	$(CORE)/bin/python -m tests.installed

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

bench-checker: $(CORE)/ready
	$(CORE)/bin/python -m tests.benchmarks.checker $(ARGS)

record-legacy: .venv/paddle2/ready
	.venv/paddle2/bin/python -m tests.legacy.record $(ARGS)

# Compiling all of their dependencies takes minutes, and the tests import few of them.
$(NLP)/ready $(FORMERS)/ready: PIP_OPTIONS := --no-compile

# PaddleNLP and PaddleFormers cannot share an environment. Each install writes the one egg-info, so they take turns.
.venv/%/ready: setup.cfg tests/requirements/%.txt
	$(PYTHON) -m venv .venv/$*
	flock .venv .venv/$*/bin/pip install --quiet $(PIP_OPTIONS) -r tests/requirements/$*.txt
	touch $@
