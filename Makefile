# Each target installs what it needs into .venv.
PYTHON ?= python3
BIN := .venv/bin
TXL := $(BIN)/transformer-xl
# What pip needs besides, for this machine's GPU. A .venv from before the GPU is brought up to date.
FOR_GPU := $(shell $(PYTHON) tf/system/gpus.py 2>/dev/null)
INSTALLED := .venv/.installed$(if $(FOR_GPU),-gpu)
PYTEST := $(BIN)/python -m pytest -n 2 --dist worksteal
NODE := node_modules/.package-lock.json
DEMO := --data_dir=demo/python-manual.txt --model_dir=demo/model --raport_file=demo/report.json

.PHONY: setup demo test test-all test-gpu test-lowest test-container test-windows test-arm lint soak crosscheck benchmark quality horovod

setup: $(INSTALLED)

demo: setup
	mkdir -p demo
	$(BIN)/python -c 'from pydoc_data.topics import topics; from pathlib import Path; \
	Path("demo/python-manual.txt").write_text("".join(dict.fromkeys(topics.values())), "utf-8")'
	$(TXL) train $(DEMO) --restart --preset=auto --minutes=2
	$(TXL) eval $(DEMO) --eval_split=test --cache
	$(TXL) generate --model_dir=demo/model --prompt='The "for" statement' --max_tokens=120 \
	  --top_p=0.9 --seed=1

test: .venv/.installed-test
	$(PYTEST)

test-all: .venv/.installed-all
	$(MAKE) -j 2 horovod $(NODE)
	$(PYTEST) -m 'slow and not soak' $(TESTS)

test-gpu: .venv/.installed-test
	$(BIN)/python -m pytest --gpu -m 'not peer' tests/test_reference.py

test-lowest:
	PYTHON=$(PYTHON) WITH_ALL=1 .ci/lowest -n 2 --dist worksteal -m 'not soak and not peer'

test-container:
	.ci/container

test-windows test-arm: test-%:
	.ci/$*

lint: .venv/.installed-lint $(NODE)
	node_modules/.bin/biome check --error-on-warnings
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	.ci/complexity tf benchmarks examples tests
	$(BIN)/hadolint Dockerfile
	$(BIN)/shellcheck .ci/* *.sh tf/*.sh tf/scripts/*.sh tf/scripts/docker/*.sh

soak: .venv/.installed-all horovod
	$(BIN)/python -m pytest -m soak -s

crosscheck: .venv/.installed-test .venv-peer/.installed
	$(BIN)/python -m pytest -m peer

benchmark: .venv/.installed-test .venv-peer/.installed
	$(BIN)/python benchmarks/speed.py --work=build/benchmark $(if $(REVISION),--revision=$(REVISION)) $(FLAGS)
	$(if $(FLAGS),,$(BIN)/python benchmarks/onnx_speed.py --work=build/benchmark)

quality: .venv/.installed-test
	$(BIN)/python -m pip install --quiet "pyppmd>=1.1"
	$(BIN)/python benchmarks/quality.py --work=build/quality $(if $(REVISION),--revision=$(REVISION)) $(FLAGS)

horovod: setup
	MAKEFLAGS= PYTHON=$(BIN)/python bash tf/scripts/install_horovod.sh

$(INSTALLED): requirements.txt pyproject.toml
	@$(PYTHON) -c 'import sys; (3, 10) <= sys.version_info < (3, 15) or sys.exit("Error: this is " \
	"Python %d.%d, and TensorFlow needs 3.10 to 3.14. Name another, as in: make PYTHON=python3.12" \
	% sys.version_info[:2])'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -r requirements.txt -e . $(FOR_GPU)
	touch $@

.venv/.installed-test: tests/requirements.txt $(INSTALLED)
	$(BIN)/python -m pip install --quiet -r $<
	touch $@

.venv/.installed-all .venv/.installed-lint: .venv/.installed-%: tests/requirements-%.txt .venv/.installed-test
	$(BIN)/python -m pip install --quiet -r $<
	touch $@

$(NODE): package.json package-lock.json
	npm ci --silent --no-audit --no-fund --ignore-scripts

.venv-peer/.installed: benchmarks/peer-requirements.txt
	$(PYTHON) -m venv .venv-peer
	.venv-peer/bin/python -m pip install --quiet -r $<
	touch $@
