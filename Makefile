PYTHON ?= python3
BIN = .venv/bin
PIP = $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test lint wheel benchmarks pictures

demo: .venv/for-demo
	$(BIN)/python examples/finetune.py

test: .venv/for-tests
	$(BIN)/pytest -n 2
	KERAS_BACKEND=torch $(BIN)/pytest tests/with_keras tests/conformance -k keras

lint: .venv/for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel: .venv/for-tests
	bash .ci/try-the-wheel

benchmarks: .venv-benchmarks/ready
	.venv-benchmarks/bin/python benchmarks/run.py $(ONLY)

pictures: .venv/for-tests
	$(BIN)/python docs/pictures/draw.py
	$(BIN)/python examples/range_test.py docs/pictures/range-test.png

.venv/for-demo: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) "pip>=25.1"
	$(PIP) --editable ".[transformers]" scikit-learn
	touch $@

.venv/for-tests: .venv/for-demo
	$(PIP) --editable ".[transformers,lightning,orbax,keras,paddle,plot]" --group dev
	touch $@

.venv-benchmarks/ready: pyproject.toml benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-benchmarks
	.venv-benchmarks/bin/python -m pip install --quiet -r benchmarks/requirements.txt --editable .
	touch $@
