PYTHON ?= python3
BIN := .venv/bin
BRIDGE_BIN := .venv-bridge/bin
CORE_TESTS := --ignore tests/bridge --ignore tests/vision --ignore tests/deepspeed --ignore tests/export/trainers

.PHONY: demo docs test test-core test-bridge test-oldest-bridge test-slow test-vision test-deepspeed test-lower-bounds lint
.PHONY: test-llama-factory test-axolotl

demo: .venv/demo-ready
	$(BIN)/python examples/demo.py

docs: .venv/ready
	$(BIN)/mkdocs build --strict

test: test-core test-bridge test-oldest-bridge

test-core: .venv/ready
	$(BIN)/python -m pytest -q -n 2 --dist loadfile $(CORE_TESTS)

test-bridge: .venv-bridge/ready
	$(BRIDGE_BIN)/python -m pytest -q tests/bridge

test-oldest-bridge: .venv-bridge/oldest/ready
	BRIDGE_RELEASE=0.6.0 PYTHONPATH=.venv-bridge/oldest $(BRIDGE_BIN)/python -m pytest -q \
		$(addprefix tests/bridge/,test_provider.py test_training.py test_images.py test_use_packplan.py)

test-slow: .venv/ready
	$(BIN)/python -m pytest -q -n 2 --dist loadfile -m slow $(CORE_TESTS)

test-vision: .venv-vision/ready
	.venv-vision/bin/python -m pytest -q tests/vision

test-deepspeed: .venv-deepspeed/ready
	.venv-deepspeed/bin/python -m pytest -q tests/deepspeed

test-llama-factory test-axolotl: test-%: .venv/ready .venv-%/trainer-ready
	TRAINER_PYTHON=.venv-$*/bin/python $(BIN)/python -m pytest -q tests/export/trainers -k $(subst -,_,$*)

test-lower-bounds: .venv-lower-bounds/ready
	.venv-lower-bounds/bin/python -m pytest -q -n 2 --dist loadfile $(CORE_TESTS)

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The demo imports little of what it installs, so compiling all of that waits until the tests need it.
.venv/demo-ready: setup.cfg scripts/install_torch.sh
	$(PYTHON) -m venv .venv
	scripts/install_torch.sh .venv --no-compile
	$(BIN)/python -m pip install --quiet --no-compile --editable .
	touch $@

.venv/ready: .venv/demo-ready
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	-$(BIN)/python -m compileall -qq -j 0 .venv/lib
	touch $@

.venv-bridge/ready: setup.cfg scripts/install_torch.sh $(wildcard scripts/bridge_cpu/*.*)
	PYTHON=$(PYTHON) scripts/bridge_cpu/install.sh .venv-bridge
	touch $@

.venv-bridge/oldest/ready: .venv-bridge/ready
	scripts/bridge_cpu/install_oldest.sh .venv-bridge
	touch $@

# PyPI's torchvision does not import beside the CPU build of torch, so these tests get the 5 GB CUDA build.
.venv-vision/ready: setup.cfg
	$(PYTHON) -m venv .venv-vision
	.venv-vision/bin/python -m pip install --quiet torch==2.14.1 torchvision==0.29.1 num2words --editable '.[dev]'
	touch $@

.venv-deepspeed/ready: setup.cfg scripts/install_torch.sh
	$(PYTHON) -m venv .venv-deepspeed
	scripts/install_torch.sh .venv-deepspeed
	.venv-deepspeed/bin/python -m pip install --quiet deepspeed==0.20.4 pytest hypothesis --editable '.[train]'
	touch $@

.venv-llama-factory/trainer-ready .venv-axolotl/trainer-ready: .venv-%/trainer-ready: scripts/install_trainer.sh
	PYTHON=$(PYTHON) scripts/install_trainer.sh $* .venv-$*
	touch $@

# uv finds the test tools that suit these old releases in seconds, where pip searches for many minutes.
.venv-lower-bounds/ready: setup.cfg scripts/lower_bounds.py
	$(PYTHON) -m venv .venv-lower-bounds
	$(PYTHON) scripts/lower_bounds.py >.venv-lower-bounds/constraints.txt
	.venv-lower-bounds/bin/python -m pip install --quiet uv
	.venv-lower-bounds/bin/python -m uv pip install --quiet --constraint .venv-lower-bounds/constraints.txt --editable '.[dev]'
	touch $@
