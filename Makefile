PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The extension is rebuilt whenever one of these changes.
BUILD_INPUTS := pyproject.toml constraints.txt CMakeLists.txt $(shell find csrc -type f)
CXX_SOURCES := $(shell find csrc tests -name '*.cpp' -o -name '*.h') \
	$(shell find src tests -name '*.cu' -o -name '*.cuh')

# pip installs the versions in constraints.txt. Newer releases of pip take the second variable
# for the packages that build the extension, and older ones use the first.
PINNED := PIP_CONSTRAINT=constraints.txt PIP_BUILD_CONSTRAINT=constraints.txt

.PHONY: run install bundle constraints test test-slow test-gpu gpu-packages browser lint format

run: install
	$(BIN)/ringserve serve $(ARGS)

install: $(VENV)/.installed

# make bundle [EXTRAS=torch,langgraph] [MODEL=NAME_OR_FOLDER] [REVISION=COMMIT]
bundle: | $(BIN)/pip
	$(PINNED) $(BIN)/python -m deploy.bundle.build --extras '$(EXTRAS)' --model '$(MODEL)' \
		--revision '$(REVISION)' $(ARGS)

test: $(VENV)/.test-tools browser
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

test-slow: $(VENV)/.test-tools
	$(BIN)/pytest -m slow $(ARGS)

# make test-gpu [ARGS='STAGE... --results FOLDER']
# It installs nothing, so that it runs offline: PYTHON must have the packages of docs/gpu.md.
test-gpu:
	$(PYTHON) -m benchmarks.gpu $(ARGS)

# The server's packages that an image for PyTorch usually lacks, to take to a GPU without a network.
GPU_PYTHON_VERSION ?= 3.12
gpu-packages:
	$(PINNED) $(PYTHON) -m pip install --quiet --upgrade --no-compile --target build/gpu-packages \
		--only-binary :all: --python-version $(GPU_PYTHON_VERSION) \
		$(foreach glibc,2014 _2_28 _2_31,--platform manylinux$(glibc)_x86_64) \
		fastapi llguidance msgspec pydantic uvicorn websockets

browser: $(VENV)/.test-tools
	$(BIN)/python -m tests.web.chromium

lint: $(VENV)/.test-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)

format: $(VENV)/.test-tools
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_SOURCES)

# Pins new dependencies and keeps the other pins. ARGS=--upgrade moves them all.
# Triton is left to pyproject.toml, since its version depends on the build of torch.
constraints: | $(BIN)/pip
	$(BIN)/pip install --quiet uv
	$(BIN)/python -c 'import sys, tomllib; \
		print(*tomllib.load(sys.stdin.buffer)["build-system"]["requires"], sep="\n")' \
		< pyproject.toml | $(BIN)/uv pip compile pyproject.toml - --all-extras --universal \
		--python-version 3.11 --no-annotate --quiet --custom-compile-command 'make constraints' \
		--no-emit-package triton --output-file constraints.txt $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(BUILD_INPUTS) | $(BIN)/pip
	$(PINNED) $(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.test-tools: $(BUILD_INPUTS) | $(BIN)/pip
	$(PINNED) $(BIN)/pip install --quiet --editable '.[test,lint]'
	touch $@ $(VENV)/.installed
