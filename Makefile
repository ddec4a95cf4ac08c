PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-long test-docker test-network test-kubernetes lint proto hashes benchmark coverage

demo: .venv/.installed
	$(BIN)/wardfed demo

# Nodes save before every message. On a disk, that takes a third of the suite's time.
IN_MEMORY = $(shell df --output=avail /dev/shm 2>/dev/null | awk 'NR == 2 && $$1 > 4e6 { print "/dev/shm" }')

# Tests start a thousand processes, which would each compile the source where bytecode is not written.
test: .venv/.developer
	$(BIN)/python -m compileall -q client common deploy local_server server
	PYTEST_DEBUG_TEMPROOT=$(IN_MEMORY) $(BIN)/pytest -n 2

# 100 kills, the stroke trial by hospital, a 600 MB model, and other tests that take minutes.
test-long: .venv/.developer
	$(BIN)/pytest -m long

# Needs a Docker engine with Compose.
test-docker: .venv/.developer
	$(BIN)/pytest -m docker

# Needs root, iproute2, nftables, vde-switch and vde-wirefilter.
test-network: .venv/.developer
	$(BIN)/pytest -m network

# Needs helm, kubectl, kube-apiserver and etcd. Pods run only in the cluster that TEST_KUBECONFIG names.
test-kubernetes: .venv/.developer
	$(BIN)/pytest -m kubernetes

coverage: .venv/.developer
	$(BIN)/coverage erase
	$(BIN)/coverage run -m pytest -n 2
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage report

# Run nothing beside it. It needs `ss`, from iproute2, and keeps 8 GB of candidates in ~/.cache.
benchmark: .venv/.developer .venv/nvflare/.installed
	$(BIN)/python benchmarks/encryption.py

.venv/nvflare/.installed: requirements/nvflare.txt
	$(PYTHON) -m venv .venv/nvflare
	.venv/nvflare/bin/pip install --quiet --requirement requirements/nvflare.txt
	touch $@

lint: .venv/.developer
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

proto: .venv/.developer
	$(BIN)/python -m grpc_tools.protoc -Icommon --python_out=common --mypy_out=common \
		--plugin=protoc-gen-mypy=$(BIN)/protoc-gen-mypy common/wardfed_common/wire.proto

# After a change to image.txt or torch.txt.
HASH := $(BIN)/uv pip compile --quiet --generate-hashes --no-header --no-annotate --python-version 3.11 --python-platform x86_64-manylinux_2_28
hashes: .venv/.installed
	$(HASH) --no-deps requirements/image.txt --output-file requirements/image-hashes.txt
	$(HASH) --constraint requirements/image.txt requirements/torch.txt --output-file requirements/torch-hashes.txt

.venv/.installed: pyproject.toml requirements/image.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint requirements/image.txt --editable .
	touch $@

.venv/.developer: .venv/.installed requirements/dev.txt
	$(BIN)/pip install --quiet --constraint requirements/image.txt --requirement requirements/dev.txt
	touch $@
