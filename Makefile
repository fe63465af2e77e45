PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Packages are installed with no bytecode, since few of their modules are ever imported.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-system test-gpu test-pythons lint bench install

demo: install
	$(BIN)/onward demo

test: install
	$(BIN)/pytest -n 2 --dist worksteal -q -m "not slow and not system"

test-slow: install
	$(BIN)/pytest -n 2 --dist worksteal -q -m "slow and not system"

# Many of these only wait, for Slurm or for a timeout, so there is a worker more than cores.
test-system: install $(VENV)/open3d
	$(BIN)/pytest -n 3 --dist loadfile -q -m system

# Installs nothing: it takes torch from $(PYTHON), and Onward from src/. See docs/gpu.md.
test-gpu:
	@$(PYTHON) -m tests.gpu $(ARGS)

# What depends on CPython's internals needs only pytest: make test-pythons PYTHONS="python3.13 ..."
test-pythons:
	for python in $(PYTHONS); do \
		PYTHONPATH=src $$python -m pytest -q --noconftest -c /dev/null -p no:cacheprovider \
			tests/introspect || exit; \
	done

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/pip install -q -r benchmarks/requirements.txt
	$(BIN)/python -m benchmarks

# An editable install has no bytecode, and where none may be written each launch would compile anew.
install: $(VENV)/installed
	$(BIN)/python -m compileall -q src

# Torch goes first, so that no other package chooses its version.
$(VENV)/installed: pyproject.toml requirements-dev.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q --no-compile torch==2.13.0
	$(BIN)/pip install -q --no-compile -r requirements-dev.txt -e .
	$(BIN)/python -c 'import torch._dynamo, torch.distributed.fsdp'
	touch $@

# Apart from the other packages, so that it changes none of their versions.
$(VENV)/open3d: requirements-open3d.txt | $(VENV)/installed
	rm -rf $@ $@.part
	$(BIN)/pip install -q --no-deps --target $@.part -r $<
	mv $@.part $@
