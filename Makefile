# Each target sets up the virtual environment and builds what it needs. ARGS goes to the program it runs.
# docs/development.md lists the targets, and docs/install.md the build settings.

PYTHON ?= python3
VENV ?= .venv
CLANG_FORMAT ?= $(or $(shell command -v clang-format-14),clang-format)
CLANG_TIDY ?= $(or $(shell command -v clang-tidy-14),clang-tidy)

PY := $(VENV)/bin/python
INSTALL ?= $(PY) -m pip install
LIBRARY = transformer_engine_torch/_C$(shell $(PY) -c 'import sysconfig as s; print(s.get_config_var("EXT_SUFFIX"))')

.PHONY: build build-classic demo bench bench-jobs check-wheel clean test test-quick test-boundary test-c test-python
.PHONY: compile trainers lint lint-python lint-format lint-tidy lint-cuda
.DELETE_ON_ERROR:
.NOTPARALLEL: # The builds share one ninja folder, and ninja is parallel itself.

# ---- Building and running ----

build: $(VENV)/.has-demo
	$(PY) setup.py --quiet build_ext --inplace

build-classic: $(VENV)/.has-demo
	rm -rf build/classic
	TE_WITH_STABLE_ABI=0 $(PY) setup.py --quiet build --build-lib build/classic

$(PY):
	$(PYTHON) -m venv $(VENV)

$(VENV)/bin/uv: | $(PY)
	$(PY) -m pip install uv

# Without build isolation, torch is fetched once and objects are kept between builds. The build comes ahead of
# the install because pip would hide its progress.
$(VENV)/.has-torch: pyproject.toml | $(PY)
	$(INSTALL) 'setuptools>=77' ninja 'pybind11>=2.12' 'torch>=2.10'
	$(PY) -c 'import setup; print(*setup.compiler_requirements())' | xargs -r $(INSTALL)
	touch $@

compile: $(VENV)/.has-torch
	$(PY) setup.py --quiet build_ext --inplace

$(VENV)/.has-demo: $(VENV)/.has-torch
	$(PY) setup.py --quiet build_ext --inplace
	$(INSTALL) --no-build-isolation --editable '.[demo]'
	touch $@

$(VENV)/.has-tools: $(VENV)/.has-demo
	$(INSTALL) --no-build-isolation --editable '.[test,lint]'
	touch $@

# The tests of a trainer that is not installed are skipped.
trainers: $(VENV)/.has-tools
	DS_BUILD_OPS=0 $(INSTALL) --no-build-isolation --editable '.[trainers]'

demo: build
	$(PY) examples/demo.py $(ARGS)

bench: $(VENV)/.has-tools build
	$(PY) -m benchmarks $(ARGS)

bench-jobs: $(VENV)/.has-tools build
	$(PY) -m benchmarks.jobs $(ARGS)

check-wheel: $(VENV)/bin/uv
	$(PY) qa/check_wheel.py $(ARGS)

clean:
	rm -rf build dist transformer_engine_torch/_C.*

# ---- Tests ----

C_FLAGS := -std=c11 -D_POSIX_C_SOURCE=200809L -Icsrc
SANITIZED := $(C_FLAGS) -O1 -g -Wall -Wextra -Werror -Wno-missing-field-initializers -ffp-contract=fast \
	-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all
CORE_SOURCES := $(wildcard csrc/core/*.c csrc/core/plan/*.c csrc/cpu/*.c)
PROGRAM_SOURCES := $(wildcard tests/c/*.c tests/release/*/*.c examples/*.c)
PROGRAMS := $(PROGRAM_SOURCES:%.c=build/sanitized/%)
CORE_OBJECTS := $(CORE_SOURCES:%.c=build/sanitized/%.o)

test: test-boundary test-c test-python

# The inner loop: one ABI, and nothing large, compiled or multi-process.
test-quick: $(VENV)/.has-tools build
	$(PY) qa/run_tests.py --abi stable --quiet --numprocesses=auto --maxprocesses=8 -m 'not heavy' $(ARGS)

test-boundary: build
	PYTHON=$(PY) bash qa/L0_pytorch_lint/test.sh --binary $(LIBRARY)

test-c: $(PROGRAMS)
	@set -e; for program in $^; do echo $$program; $$program; done

test-python: $(VENV)/.has-tools build build-classic
	$(PY) qa/run_tests.py $(ARGS)

$(PROGRAMS): %: %.o $(CORE_OBJECTS)
	@$(CC) $(SANITIZED) $^ -lm -o $@

# A released example is compiled against the header of its release, and linked with today's core.
build/sanitized/tests/release/%/quantize_and_multiply.o: HEADERS = -I$(<D)/include

# The first release's layouts, less the linear layer's two calls, which plans have replaced.
build/sanitized/tests/release/v1/layout.o: tests/release/v1/layout.c Makefile
	@mkdir -p $(@D)
	@sed -e '/^te_status te_linear_/{N;d;}' -e '/te_linear_/d' $< | $(CC) $(SANITIZED) -MMD -MP -MT $@ -xc -c - -o $@

build/sanitized/%.o: %.c Makefile
	@mkdir -p $(@D)
	@echo $@
	@$(CC) $(HEADERS) $(SANITIZED) -MMD -MP -c $< -o $@

-include $(CORE_OBJECTS:.o=.d) $(PROGRAMS:=.d)

# ---- Lint ----

NATIVE_FILES = $(shell find csrc tests examples -regex '.*\.\(c\|h\|cpp\|cu\|cuh\)')
CUDA_INCLUDE = $(shell $(PY) -c 'import setup; home = setup.find_cuda(); print(home / "include" if home else "")')
BINDING_FLAGS = -std=c++20 -Icsrc -DTE_WITH_CUDA=1 $(shell $(PY) -c 'import setup; print(*setup.binding_includes())')
tidy = printf '%s\n' $(1) | xargs -P $(shell nproc) -I {} $(CLANG_TIDY) --quiet {} -- $(2)

lint: lint-python lint-format lint-tidy lint-cuda

lint-python: $(VENV)/.has-tools
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy

lint-format:
	@$(CLANG_FORMAT) --dry-run --Werror $(NATIVE_FILES)

lint-tidy: $(VENV)/.has-demo
	$(call tidy,$(CORE_SOURCES) $(filter-out %/layout.c,$(PROGRAM_SOURCES)),$(C_FLAGS))
	$(if $(CUDA_INCLUDE),$(call tidy,$(filter csrc/cuda/%.c,$(NATIVE_FILES)),$(C_FLAGS) -isystem $(CUDA_INCLUDE)),\
		@echo 'no CUDA toolkit, so csrc/cuda is not linted')
	$(call tidy,$(filter %.cpp,$(NATIVE_FILES)),$(BINDING_FLAGS) -DTE_WITH_STABLE_ABI=1)
	$(call tidy,$(filter %.cpp,$(NATIVE_FILES)),$(BINDING_FLAGS) -DTE_WITH_STABLE_ABI=0)

# clang-tidy 14 cannot parse CUDA 13, so nvcc judges the kernels. The flag would invalidate the usual objects.
lint-cuda: $(VENV)/.has-demo
	$(if $(filter 1,$(TE_WERROR)),,TE_WERROR=1 TE_BUILD_DIR=build/strict/objects) \
		$(PY) setup.py --quiet build_ext --build-lib build/strict
