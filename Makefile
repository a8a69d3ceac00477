PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready

.PHONY: demo test lint

demo: $(READY)
	mkdir -p out
	$(BIN)/h3gen --model demo --prompt "a fox in the snow" --seed 1 --attention sparse -o out/demo.mp4

test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal

# mypy needs the folders under their installed names.
lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/src/h3gen
	for name in attention cli engine pipelines server vae; do ln -sfn ../../../$$name build/src/h3gen/$$name; done
	$(BIN)/mypy

# A torch that is already in .venv stays. CPU builds of torch bring no Triton, which the kernel tests need.
$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	if $(BIN)/pip show -q torch 2>/dev/null; then grep -v '^torch=='; else cat; fi <constraints.txt >.venv/constraints.txt
	$(BIN)/pip install -q -c .venv/constraints.txt -e '.[dev]'
	test "$$(uname)" != Linux || $(BIN)/python -c 'import triton' 2>/dev/null || $(BIN)/pip install -q triton==3.6.0
	touch $@
