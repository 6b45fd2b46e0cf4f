PYTHON ?= python3
BIN = .venv/bin
PIP = $(BIN)/python -m pip install --quiet --constraint constraints.txt
# Where pyenv provides python3.10, PYENV_VERSION makes it choose its latest 3.10.
OLDEST_PYTHON ?= PYENV_VERSION=3.10 python3.10
OLDEST = .venv-oldest/bin
DEVICE ?= cuda

.PHONY: demo test test-oldest test-peers gpu lint wheel docs benchmarks pictures

demo: .venv/for-demo
	$(BIN)/python examples/finetune.py

test: .venv/for-tests
	$(BIN)/pytest -n 2
	KERAS_BACKEND=torch $(BIN)/pytest tests/with_keras tests/conformance -k keras

# The cases torch-paddle-* run torch against Paddle's recorded weights.
test-oldest: .venv-oldest/ready
	$(OLDEST)/pytest -n 2 -rfEs tests/core tests/with_torch tests/trainers
	$(OLDEST)/pytest -n 2 -rfEs tests/conformance tests/released \
		-k "not (optax or keras or paddle) or torch-paddle"

# DeepSpeed compiles its optimizer for offloading with the ninja that it finds on the PATH.
test-peers: .venv-peers/ready
	PATH="$(CURDIR)/.venv-peers/bin:$$PATH" .venv-peers/bin/pytest -n 2 -rfEs tests/peers

# With DEVICE=cpu it runs the same code, but for what only CUDA has.
gpu: export TORCH_TEST_DEVICE = $(DEVICE)
gpu: .venv/for-tests
	$(BIN)/pytest -rfEs tests/gpu
	$(BIN)/pytest -rfEs tests/conformance -k "not (optax or keras or paddle) or torch-paddle"
	$(MAKE) benchmarks ONLY="lars lamb layer_decay"

lint: .venv/for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel: .venv/for-tests
	bash .ci/try-the-wheel

docs: .venv/for-tests
	KERAS_BACKEND=jax $(BIN)/mkdocs build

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

# Each lower bound in pyproject.toml becomes a pin; constraints-oldest.txt pins the rest.
.venv-oldest/ready: pyproject.toml constraints-oldest.txt
	@$(OLDEST_PYTHON) -m venv .venv-oldest || \
		{ echo "This needs Python 3.10. Install it, or set OLDEST_PYTHON to its path." >&2; exit 1; }
	grep -oE '"[A-Za-z0-9._-]+>=[0-9.]+' pyproject.toml | sed 's/"//; s/>=/==/' >.venv-oldest/bounds.txt
	$(OLDEST)/python -m pip install --quiet "pip>=25.1"
	$(OLDEST)/python -m pip install --quiet --no-compile \
		--constraint .venv-oldest/bounds.txt --constraint constraints-oldest.txt \
		--editable ".[transformers,lightning,plot]" hypothesis omegaconf peft pytest pytest-xdist
	touch $@

.venv-peers/ready: pyproject.toml constraints-peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet "pip>=25.1"
	.venv-peers/bin/python -m pip install --quiet --constraint constraints-peers.txt \
		--editable ".[transformers,keras,optax]" --group peers
	touch $@

.venv-benchmarks/ready: pyproject.toml benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-benchmarks
	.venv-benchmarks/bin/python -m pip install --quiet -r benchmarks/requirements.txt --editable .
	touch $@
