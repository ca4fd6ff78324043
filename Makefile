PYTHON ?= python3
BIN := .venv/bin
BRIDGE_BIN := .venv-bridge/bin

.PHONY: demo test test-core test-bridge test-oldest-bridge lint

demo: .venv/ready
	$(BIN)/python examples/demo.py

test: test-core test-bridge test-oldest-bridge

test-core: .venv/ready
	$(BIN)/python -m pytest -q -n 2 --ignore tests/bridge

test-bridge: .venv-bridge/ready
	$(BRIDGE_BIN)/python -m pytest -q tests/bridge

test-oldest-bridge: .venv-bridge/oldest/ready
	BRIDGE_RELEASE=0.6.0 PYTHONPATH=.venv-bridge/oldest $(BRIDGE_BIN)/python -m pytest -q \
		$(addprefix tests/bridge/,test_provider.py test_training.py test_images.py)

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/ready: setup.cfg scripts/install_torch.sh
	$(PYTHON) -m venv .venv
	scripts/install_torch.sh .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

.venv-bridge/ready: setup.cfg scripts/install_torch.sh $(wildcard scripts/bridge_cpu/*.*)
	PYTHON=$(PYTHON) scripts/bridge_cpu/install.sh .venv-bridge
	touch $@

.venv-bridge/oldest/ready: .venv-bridge/ready
	scripts/bridge_cpu/install_oldest.sh .venv-bridge
	touch $@
