# Every target does its own set-up, in a virtual environment of its own. Pass options as ARGS="...".
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
# Test processes. With JOBS=0 the tests run in pytest's own, as a debugger needs.
JOBS ?= 2
EXTRAS ?= torch,onnx,dask,peers,models,examples,test,lint,docs,bench

BIN := $(VENV)/bin
# Compiling every file of the peers takes a minute, so Python compiles and keeps those that it imports.
PIP := $(BIN)/python -m pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE
BUILD_REQUIRES := import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["build-system"]["requires"], sep="\n")
# pip would compile in a folder that it throws away, so the kernels are left to `build`, which is incremental.
INSTALL := FASTCONV_BUILD_ISAS=none $(PIP) --no-build-isolation

# Tests of every layer of the code, which need no network and take under a minute.
QUICK := tests/graph tests/kernels --ignore tests/kernels/test_copy_and_epilogue.py \
	tests/planner/test_sizes.py tests/planner/test_size_classes.py tests/conv/test_conv_errors.py \
	tests/conv/test_conv_layers.py tests/conv_grad/test_conv_vjp.py tests/int8/test_quantized.py \
	tests/nn/test_activations.py tests/rnn/test_rnn_edges.py tests/networks/test_network.py \
	tests/networks/test_network_gradients.py tests/onnx/test_session.py tests/onnx/test_traps.py \
	tests/interop/test_scipy_patch.py tests/runtime/test_out.py tests/test_interface.py tests/test_stored_data.py

FLAVOURS := sanitize clang serial oldest nehalem haswell sapphire arm
IN_VENV := PATH="$(abspath $(BIN)):$$PATH"

.PHONY: run test quick lint docs race bars asv build clean fuzz wheel $(FLAVOURS)
.NOTPARALLEL:

run: build
	$(BIN)/fastconv bench $(ARGS)

test: $(VENV)/extras.stamp build
	$(BIN)/python -m pytest -n $(JOBS) --all-extras $(ARGS)

quick: $(VENV)/extras.stamp build
	$(BIN)/python -m pytest -q -n $(JOBS) $(QUICK) $(ARGS)

$(FLAVOURS): $(VENV)/extras.stamp
	$(IN_VENV) tools/test_build.sh $@ $(ARGS)

fuzz: $(VENV)/extras.stamp
	$(IN_VENV) tools/test_build.sh sanitize fuzz $(ARGS)

wheel: $(VENV)/package.stamp
	$(INSTALL) -e '.[wheel]'
	$(IN_VENV) tools/check_wheel.sh

lint: $(VENV)/extras.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(IN_VENV) cython-lint fastconv/_kernels
	$(BIN)/mypy

docs: $(VENV)/extras.stamp build
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs build/html $(ARGS)
	@echo "The manual is at build/html/index.html"

race bars: $(VENV)/extras.stamp build
	$(BIN)/python -m benchmarks $@ $(ARGS)

asv: $(VENV)/extras.stamp build
	$(BIN)/asv machine --yes > /dev/null
	$(BIN)/asv run --python=same --show-stderr $(ARGS)

build: $(VENV)/package.stamp
	@echo "Compiling the kernels that have changed (a few minutes the first time)"
	$(BIN)/python setup.py --quiet build_ext --inplace

clean:
	rm -rf build dist .asv .mypy_cache .pytest_cache .ruff_cache *.egg-info $(VENV)
	find fastconv -name '*.so' -delete
	find benchmarks docs fastconv tests -name __pycache__ -prune -exec rm -r {} +

$(VENV)/package.stamp: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("needs Python 3.11 or later: make PYTHON=...")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -c '$(BUILD_REQUIRES)' > $(VENV)/build-requires.txt
	$(PIP) -r $(VENV)/build-requires.txt
	$(INSTALL) -e .
	touch $@

$(VENV)/extras.stamp: $(VENV)/package.stamp
	$(INSTALL) '$(TORCH)' -e '.[$(EXTRAS)]'
	touch $@
