PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml setup.py $(wildcard mllama_gguf/quant/csrc/*)
WHEEL_INPUTS := $(BUILD_INPUTS) README.md tools/wheels.py $(shell find mllama_gguf -name '*.py' -o -name '*.gguf')
DEMO := generate demo --image examples/red-circle.png --prompt "What is in this image?" --temperature 0
WINDOWS_TESTS := $(addprefix tests/,test_windows.py test_saving.py test_interruptions.py loaders packing/test_devices.py \
	$(addprefix apps/,test_cli.py test_chat_command.py serving) \
	$(addprefix apps/captioning/test_,files.py documents.py training_sets.py losing_nothing.py) \
	$(addprefix engine/test_,grammar.py schedules.py threads.py speculation.py) \
	$(addprefix mllama/,convert test_checkpoint.py test_layout.py test_generate.py test_fused.py test_adapters.py test_low_precision.py) \
	$(addprefix quant/test_,int8.py int8_check.py backward.py native.py attention.py quantize.py))
TEST_TOOLS := hypothesis instructor jsonschema langchain-ollama langchain-openai llama-models==0.3.0 lm-eval ollama openai pexpect pytest pytest-xdist trl
ORACLE := $(shell grep -o 'transformers>=[0-9.]*,<[0-9.]*' pyproject.toml)

.PHONY: demo test slow lint wheels windows oldest newest gpu gpu-wheels

demo: $(VENV)/.package
	$(BIN)/mllama-gguf $(DEMO)

# Compiling is most of the time, and runs on one core. Idle threads must sleep, or the two workers starve each other.
test slow windows oldest newest: export OMP_WAIT_POLICY = passive

test: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow"

slow: wheels
	$(BIN)/pytest -n 2 --dist worksteal -m slow

wheels: dist/.built

windows: .wine/.installed
	$(BIN)/python tools/wine.py run -m mllama_gguf $(DEMO)
	$(BIN)/python tools/wine.py run -m pytest -n 2 --dist worksteal -m "not slow" -p no:cacheprovider \
		-o pythonpath="benchmarks examples tests tools .wine/references" $(WINDOWS_TESTS)

# Each downloads a torch of its own. The oracle's transformers raises other versions, so those are tested first.
oldest: RESOLUTION = lowest-direct
newest: RESOLUTION = highest
oldest newest: $(VENV)/.dev
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python build/$@
	$(BIN)/uv pip install --quiet --python build/$@ --resolution $(RESOLUTION) --editable ".[diffusion,iree,pdf,serve]"
	$(BIN)/uv pip install --quiet --python build/$@ $(TEST_TOOLS)
	build/$@/bin/pytest -n 2 tests/transformers_models/test_llama_encoder.py tests/diffusion/test_pipelines.py \
		tests/loaders/test_hub.py tests/processing/test_tokenizer.py
	$(BIN)/uv pip install --quiet --python build/$@ "$(ORACLE)"
	build/$@/bin/pytest -n 2 --dist worksteal --ignore tests/test_wheels.py --ignore tests/apps/captioning/test_cluster.py \
		-k "not wheel" $(PYTEST_FLAGS)

gpu: $(VENV)/.dev
	$(BIN)/python benchmarks/on_gpu.py

# What a GPU machine with no network may lack, beside torch and transformers.
gpu-wheels: | $(BIN)/pip
	rm -rf build/gpu-wheels
	$(BIN)/pip download --quiet --no-deps --only-binary :all: --dest build/gpu-wheels --python-version 3.11 \
		--platform manylinux_2_31_x86_64 --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 \
		llguidance
	$(BIN)/pip download --quiet --no-deps --only-binary :all: --dest build/gpu-wheels --python-version 3.11 --platform any \
		charset-normalizer diffusers filelock gguf h11 httpcore httpx importlib-metadata requests "setuptools>=77,<82" \
		urllib3 zipp

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
	$(BIN)/mypy --platform win32

dist/.built: $(WHEEL_INPUTS) | $(VENV)/.dev
	$(BIN)/python tools/wheels.py
	touch $@

.wine/.installed: dist/.built tools/wine.py
	$(BIN)/python tools/wine.py setup $$(ls -t dist/*-win_amd64.whl | head -n 1)
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.package: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.dev: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $(VENV)/.package $@
