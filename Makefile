PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-fast test-slow check-installs check-windows lint bench zoo conformance emulate fuzz training simulate tools

demo: $(VENV)/.installed
	$(BIN)/python examples/demo.py

# The tests start many processes, and each would compile xpuc anew under PYTHONDONTWRITEBYTECODE.
test: $(VENV)/.installed tools
	$(BIN)/python -m compileall -q xpuc tests
	$(BIN)/pytest --numprocesses 2 --dist worksteal

# A sample of every layer, by the rule in tests/conftest.py.
test-fast: $(VENV)/.installed tools
	$(BIN)/python -m compileall -q xpuc tests
	$(BIN)/pytest --numprocesses 2 --dist worksteal --fast

test-slow: $(VENV)/.installed tools
	$(BIN)/pytest --numprocesses 2 -m slow

check-installs: $(VENV)/.installed tools
	VENV=$(VENV) .ci/check-installs

check-windows: $(VENV)/.installed
	.ci/install-tools wine wine64 gcc-mingw-w64-x86-64-win32 xvfb xauth
	VENV=$(VENV) .ci/check-windows $(OPTIONS)

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable ".[bench]"
	$(BIN)/python -m benchmarks

zoo: $(VENV)/.installed build/zoo/.installed tools
	$(BIN)/python -m benchmarks.zoo --vision-python build/zoo/bin/python
	$(BIN)/pytest tests/pipelines/language/sweep_families.py
	build/zoo/bin/python -m pytest tests/models/sweep_detectors.py

build/zoo/.installed: benchmarks/zoo/requirements.txt
	test -x build/zoo/bin/pip || $(PYTHON) -m venv build/zoo
	build/zoo/bin/pip install --quiet --requirement $<
	touch $@

# PyTorch's operator database against eager. OPTIONS=--record takes the outcomes as the new expectation.
conformance: $(VENV)/.installed
	$(BIN)/python -m tests.conformance --jobs 2 $(OPTIONS)
	$(BIN)/python -m tests.conformance.onnx_nodes --jobs 2
	$(BIN)/pytest tests/compiler/operators/sweep_numerics.py

# The same on the emulator, with the machine code for Arc A and Arc B.
emulate: $(VENV)/.installed tools
	$(BIN)/python -m tests.conformance --jobs 2 --share 20 --target dg2 --target bmg $(OPTIONS)

# The readers of files and of --input, on new spoiled examples each time.
EXAMPLES ?= 2000
fuzz: $(VENV)/.installed
	FUZZ_EXAMPLES=$(EXAMPLES) $(BIN)/pytest tests/format/fuzz

# Training whole networks. PARTS="digits or resnet18" runs some of them.
training: $(VENV)/.installed
	$(BIN)/pytest tests/pipelines/training/demonstrations.py --capture=no -k "$(PARTS)"

# Intel's newest driver builds real models for a simulated GPU of each family, or of those in FAMILIES.
simulate: $(VENV)/.installed tools
	cat /opt/intel-gpu-sid/packages
	$(BIN)/python -m tests.runtime.drivers.level_zero.simulation /opt/intel-gpu-sid/root $(FAMILIES)

tools:
	.ci/install-tools

# torch goes first and alone, so that a build which pip is set up to prefer, such as a CPU one, is what stays.
$(VENV)/.installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
