PYTHON ?= python3
CONDA ?= micromamba
JOBS ?= 3
MARKS ?= not slow
UV := .venv/uv/bin/uv
CORE := .venv/core
NLP := .venv/paddlenlp
MINIO := .venv/minio/bin/minio
LIBRARIES := paddlenlp paddleformers

# Each folder of tests is a target, such as tests/pipeline. The long ones start first, so that the short ones
# keep every core busy to the end.
FOLDERS := $(sort $(shell find tests/*/ -name 'test_*.py' -not -path 'tests/integrations/*' | cut -d/ -f1,2))
LONGEST := tests/pipeline tests/legacy_migration test-top tests/state tests/rng tests/storage
CORE_TESTS := $(LONGEST) $(filter-out $(LONGEST),$(FOLDERS))
LIBRARY_TESTS := $(addprefix test-,$(LIBRARIES))
SIDE_BY_SIDE := --no-print-directory --jobs $(JOBS) --keep-going --output-sync

.PHONY: demo test test-full test-core test-libraries test-installed $(CORE_TESTS) $(LIBRARY_TESTS) emulator lint
.PHONY: test-transformers bench-export bench-pretrained bench-reshard bench-resume-flex
.PHONY: soak record-legacy bench bench-flex bench-resume bench-data bench-device bench-pipeline bench-legacy bench-checker
.PHONY: api-tables bench-remote bench-scale bench-background bench-checker-accuracy

# The tests start hundreds of processes, and each would compile the packages again.
unexport PYTHONDONTWRITEBYTECODE

demo: $(CORE)/ready
	@$(CORE)/bin/python docs/examples/demo.py

test: $(CORE)/ready $(MINIO)
	$(MAKE) $(SIDE_BY_SIDE) emulator $(LIBRARY_TESTS) $(CORE_TESTS) lint

test-full: .venv/transformers/ready
	$(MAKE) test MARKS=
	$(MAKE) soak

test-core: $(CORE)/ready
	$(MAKE) $(SIDE_BY_SIDE) emulator $(CORE_TESTS)

test-libraries:
	$(MAKE) $(SIDE_BY_SIDE) $(LIBRARY_TESTS)

test-installed: $(CORE)/ready
	$(CORE)/bin/pytest tests/test_installed.py

test-transformers: .venv/transformers/ready $(LIBRARIES:%=.venv/%/ready)
	for library in $(LIBRARIES); do .venv/$$library/bin/pytest tests/integrations/test_export_logits.py $(ARGS) || exit; done

$(FOLDERS): $(CORE)/ready
	$(CORE)/bin/pytest -m '$(MARKS)' $@ $(ARGS)

# These start MinIO.
tests/legacy_migration tests/nodes tests/state tests/storage $(LIBRARY_TESTS) bench-remote: $(MINIO)

# Its tests run jobs on the real Paddle 2.6.2 too.
tests/legacy_migration: .venv/paddle2/ready .venv/paddlenlp2/ready

test-top: $(CORE)/ready
	$(CORE)/bin/pytest -m '$(MARKS)' tests/test_*.py $(ARGS)

$(LIBRARY_TESTS): test-%: .venv/%/ready
	.venv/$*/bin/pytest -m '$(MARKS)' tests/integrations --ignore-glob='*/test_$(filter-out $*,$(LIBRARIES))*' $(ARGS)

emulator: $(CORE)/ready
	$(CORE)/bin/python -c 'from tests import plugin_device; plugin_device.build_once()'

lint: $(CORE)/ready
	$(CORE)/bin/ruff check .
	$(CORE)/bin/ruff format --check .
	$(CORE)/bin/mypy
	$(CORE)/bin/lint-imports

bench: $(NLP)/ready
	$(NLP)/bin/python -m tests.benchmarks.loading $(ARGS)

bench-flex: $(CORE)/ready
	$(CORE)/bin/python -m tests.benchmarks.flex_loading $(ARGS)

bench-reshard: $(CORE)/ready
	$(CORE)/bin/python -m tests.benchmarks.resharding $(ARGS)

bench-resume: $(NLP)/ready
	$(NLP)/bin/python -m tests.benchmarks.resuming $(ARGS)

bench-resume-flex: .venv/paddleformers/ready
	.venv/paddleformers/bin/python -m tests.benchmarks.resuming --only warm $(ARGS)

bench-pretrained: $(LIBRARIES:%=.venv/%/ready)
	for library in $(LIBRARIES); do .venv/$$library/bin/python -m tests.benchmarks.pretrained $(ARGS) || exit; done

bench-data: $(CORE)/ready
	$(CORE)/bin/python -m tests.benchmarks.data_loading $(ARGS)

bench-export: $(CORE)/ready
	$(CORE)/bin/python -m tests.benchmarks.exporting $(ARGS)

bench-background: $(CORE)/ready .venv/transformers/ready $(LIBRARIES:%=.venv/%/ready)
	$(CORE)/bin/python -m tests.benchmarks.background_saves $(ARGS)

bench-device: $(CORE)/ready
	$(CORE)/bin/python -m tests.benchmarks.device_saves $(ARGS)

bench-pipeline: $(NLP)/ready
	$(NLP)/bin/python -m tests.benchmarks.pipelines $(ARGS)

bench-remote: .venv/s3fs/ready
	.venv/s3fs/bin/python -m tests.benchmarks.remote $(ARGS)

bench-scale: $(CORE)/ready
	$(CORE)/bin/python -m tests.benchmarks.scale $(ARGS)

bench-legacy: $(CORE)/ready
	$(CORE)/bin/python -m tests.benchmarks.legacy $(ARGS)

bench-checker: $(CORE)/ready
	$(CORE)/bin/python -m tests.benchmarks.checker $(ARGS)

bench-checker-accuracy: $(CORE)/ready .venv/paddle2/ready
	$(CORE)/bin/python -m tests.benchmarks.checker_accuracy $(ARGS)

api-tables: $(CORE)/ready .venv/paddle2/ready
	$(CORE)/bin/python -m tests.legacy_migration.api $(ARGS)

soak: $(CORE)/ready
	$(CORE)/bin/python -m tests.pipeline.soak $(ARGS)

record-legacy: .venv/paddle2/ready .venv/paddle2-paddlenlp2/ready
	.venv/paddle2/bin/python -m tests.legacy_migration.runtime.record $(ARGS)

# uv links the packages from its cache and compiles none, so an environment takes seconds.
$(UV):
	$(PYTHON) -m pip install --quiet --target .venv/uv uv

$(MINIO):
	@command -v $(CONDA) >/dev/null || { echo "The tests need MinIO from conda-forge. Install micromamba," \
	    "or name another installer as in CONDA=conda, or put a MinIO server's program at $@." >&2; exit 1; }
	$(CONDA) create --quiet --yes --prefix $(CURDIR)/.venv/minio --override-channels -c conda-forge \
	    minio-server rclone

# By pip, whose configuration can name a CPU build of PyTorch. PyPI's brings gigabytes of CUDA.
.venv/transformers/ready: tests/requirements/transformers.txt
	$(PYTHON) -m venv --without-pip .venv/transformers
	$(PYTHON) -m pip --python .venv/transformers install --quiet --no-compile -r $<
	touch $@

# PaddleNLP and PaddleFormers cannot share an environment.
.venv/%/ready: setup.cfg tests/requirements/%.txt | $(UV)
	$(PYTHON) -m venv --without-pip .venv/$*
	$(UV) pip install --quiet --python .venv/$* -r tests/requirements/$*.txt
	touch $@
