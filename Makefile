# Each target sets up what it needs, in a virtual environment of its own.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
RANGE ?= ALL
STEPS ?= 10
OLDEST = .venv-oldest
DEVICE ?= gpu
OUTPUT ?= .asv/gpu
# Tests take a core each, so idle threads must not spin. Their many child processes need bytecode.
TESTING = OPENBLAS_NUM_THREADS=1 OMP_WAIT_POLICY=passive PYTHONDONTWRITEBYTECODE=
IN_PARALLEL = -n auto --maxprocesses 8 --dist worksteal

.PHONY: compare test test-slow test-large test-oldest test-aarch64 test-gpu lint bench bench-gpu history gate gate-speed asv-machine

compare: $(VENV)/has-jax
	$(BIN)/softmax-impls compare $(ARGS)

test: $(VENV)/has-dev
	$(TESTING) $(BIN)/pytest $(IN_PARALLEL) -m 'not slow and not large' $(ARGS)

test-slow: $(VENV)/has-dev
	$(TESTING) $(BIN)/pytest $(IN_PARALLEL) -m 'slow and not large' $(ARGS)

test-large: $(VENV)/has-dev
	$(BIN)/pytest -m large $(ARGS)

test-oldest: $(OLDEST)/has-lower-bounds
	$(TESTING) $(OLDEST)/bin/pytest $(IN_PARALLEL) $(ARGS)

test-aarch64: $(VENV)/has-dev
	.ci/aarch64 $(VENV)/aarch64 $(BIN)/pip -k numba tests/contract/test_known_values.py $(ARGS)

lint: $(VENV)/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# GPU_PYTHON names an interpreter that has the dependencies already, and then nothing is installed.
test-gpu: $(if $(GPU_PYTHON),,$(VENV)/has-dev)
	mkdir -p '$(OUTPUT)'
	$(TESTING) PYTHONUNBUFFERED=1 timeout 470 $(or $(GPU_PYTHON),$(BIN)/python) -m pytest \
		-n auto --maxprocesses 16 --dist worksteal --verbose --tb=short \
		tests/backends/triton $(wildcard tests/cli/*_cuda.py) tests/contract \
		-k '(triton or cuda or jax or xla) and not test_compilation' $(ARGS) > '$(OUTPUT)/test.log'; \
		status=$$?; tail -n 30 '$(OUTPUT)/test.log'; exit $$status

bench-gpu: $(if $(GPU_PYTHON),,$(VENV)/has-peers)
	PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" $(or $(GPU_PYTHON),$(BIN)/python) scripts/bench_gpu.py \
		--output '$(OUTPUT)' --parts $(PARTS) --device $(DEVICE) $(ARGS)

# asv takes python3.X from PATH, where it may be missing, another build or a broken shim.
bench history gate gate-speed: export PATH := $(abspath $(BIN)):$(PATH)

bench: asv-machine
	$(BIN)/asv run --show-stderr 'HEAD^!' $(ARGS)

# asv exits with 2 if an old commit fails a benchmark, which is worth publishing too.
history: asv-machine
	$(BIN)/asv run --skip-existing --steps $(STEPS) '$(RANGE)' $(ARGS) || test $$? = 2
	$(BIN)/asv publish

gate gate-speed: asv-machine
	$(if $(BASE)$(WITH),,$(error say what to compare with: make $@ BASE=<commit>, or WITH="numba==X"))
	$(BIN)/python -m impls.bench.asv.gate '$(or $(BASE),HEAD)' --with='$(WITH)' $(if $(findstring speed,$@),--speed) $(ARGS)

asv-machine: $(VENV)/has-bench
	test -f ~/.asv-machine.json && grep -qF "\"$$(uname -n)\"" ~/.asv-machine.json || $(BIN)/asv machine --yes

$(VENV)/has-%: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[$*]'
	touch $@

$(OLDEST)/has-lower-bounds: pyproject.toml .ci/lower_bounds.py
	$(PYTHON) -m venv --clear $(OLDEST)
	$(PYTHON) .ci/lower_bounds.py > $(OLDEST)/constraints.txt
	$(OLDEST)/bin/pip install --quiet --disable-pip-version-check --constraint $(OLDEST)/constraints.txt --editable '.[dev]'
	touch $@
