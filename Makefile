PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -q -n auto --dist worksteal

.PHONY: demo test test-long test-compilers lint ggml

demo: .venv/installed
	$(BIN)/raddle demo

test: .venv/installed-dev .venv/toolkits/installed
	$(PYTEST)

# With SHARE=3/8, only the third of eight equal parts.
test-long: .venv/installed-dev .venv/toolkits/installed
	$(PYTEST) -m "long and not gpu and not compilers" $(if $(SHARE),--share $(SHARE))

test-compilers: .venv/installed-dev .venv/toolkits/installed
	$(PYTEST) -m compilers

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# ggml's own CPU op, with which the tests compare the example for llama.cpp. They skip that without it.
ggml: .venv/ggml/lib/libggml-cpu.so

.venv/ggml/lib/libggml-cpu.so: | $(BIN)/pip
	micromamba create -y -q -p $(CURDIR)/.venv/ggml -c conda-forge --no-deps 'llama.cpp=9222=cpu*'

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e '.[dev]' torch==2.13.0
	touch $@ .venv/installed

# What other builds of torch bring. The tests put these beside Raddle.
BESIDE := $(BIN)/pip install -q --no-deps --upgrade --target .venv/toolkits
.venv/toolkits/installed: Makefile | $(BIN)/pip
	$(BESIDE)/nvrtc-12.4 'nvidia-cuda-nvrtc-cu12==12.4.*'
	$(BESIDE)/nvrtc-12.8 'nvidia-cuda-nvrtc-cu12==12.8.*'
	$(BESIDE)/nvrtc-newest 'nvidia-cuda-nvrtc>=13,<14'
	$(BESIDE)/bindings-12.9 'cuda-bindings==12.9.4'
	touch $@
