# `demo` and `test` need Rust, make and Python 3.11 or newer. `test-peers` and `bench*` also need
# micromamba, because the peers' compiled samplers are on conda-forge. `test-deploy` skips the tests
# whose programs it cannot install.

PYTHON ?= python3
MAMBA ?= micromamba
BIN := .venv/bin
PEERS ?= .cache/peers
FUZZ_SECONDS ?= 300
RUFF_ON := --config client-py/pyproject.toml client-py benches deploy
PEER_COMMON := python=3.11 "pytorch=*=cpu*" pyarrow libarrow-flight pandas psutil pytest tqdm
DEPLOY_TOOLS := .cache/deploy-tools
S3_SERVER := .cache/seaweedfs
HAS_MAMBA := $(shell command -v $(MAMBA))

# Python imports the core through one link, which each recipe points at the profile that it needs.
CORE := client-py/src/hopfeed/_core.abi3.so
LIBRARY := libhopfeed_python.$(if $(filter Darwin,$(shell uname)),dylib,so)
LINK_CORE = ln -sfn ../../../target/$(1)/$(LIBRARY) $(CORE)
# This is no prerequisite, because make would run it only once in `make demo test bench`.
USE_RELEASE := cargo build --locked --workspace --release && $(call LINK_CORE,release)

.PHONY: demo dev release test lint format test-rust test-python test-peers test-deploy packages
.PHONY: bench bench-modes bench-transfer bench-history bench-memory bench-build bench-soak bench-pygod
.PHONY: bench-single-seed bench-inference bench-shards beside-pyg beside-dgl environments fuzz lock
.PHONY: bench-relational bench-frames bench-appends bench-subgraphs bench-threads
.PHONY: bench-clustering bench-cluster-shuffle

demo: .venv/ready
	$(USE_RELEASE)
	HOPFEED_BIN=target/release/hopfeed $(BIN)/python client-py/examples/train_sage.py --epochs 3

# --all-targets would compile each library a second time, as a harness for benchmarks.
dev:
	cargo build --locked --workspace --lib --bins --tests
	$(call LINK_CORE,debug)

release:
	$(USE_RELEASE)

test: lint test-rust test-python

test-rust: dev
	cargo test --locked --workspace

test-python: .venv/ready $(if $(HAS_MAMBA),$(S3_SERVER)/ready) dev
	$(BIN)/pytest client-py

lint: .venv/ready
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- --deny warnings
	$(BIN)/ruff format --check $(RUFF_ON)
	$(BIN)/ruff check $(RUFF_ON)
	$(BIN)/mypy --config-file client-py/pyproject.toml client-py/src client-py/backend \
		client-py/examples benches

format: .venv/ready
	cargo fmt --all
	$(BIN)/ruff format $(RUFF_ON)
	$(BIN)/ruff check --fix $(RUFF_ON)

# The two suites run side by side, because each keeps only one core busy.
test-peers:
	$(MAKE) --jobs=2 --output-sync beside-pyg beside-dgl

beside-pyg: $(PEERS)/pyg/ready dev
	PYTHONPATH=$(CURDIR)/client-py/src $(PEERS)/pyg/bin/python -m pytest \
		$$(grep -lE 'pyg_lib|pygod|torch_geometric' client-py/tests/test_*.py)

# DGL holds this environment to the oldest libraries that the client supports, so all tests run.
# Where they apply to both backends, they run here with `hopfeed.open`.
beside-dgl: $(PEERS)/dgl/ready dev
	HOPFEED_TEST_BACKEND=open PYTHONPATH=$(CURDIR)/client-py/src \
		$(PEERS)/dgl/bin/python -m pytest client-py

# These tests run cargo, which cannot reach the job server that MAKEFLAGS may name.
test-deploy: .venv/ready $(if $(HAS_MAMBA),$(DEPLOY_TOOLS)/ready) dev
	MAKEFLAGS= $(BIN)/pytest -ra --durations=10 deploy/tests

environments: .venv/ready $(if $(HAS_MAMBA),$(PEERS)/pyg/ready $(PEERS)/dgl/ready $(DEPLOY_TOOLS)/ready)
environments: $(if $(HAS_MAMBA),$(S3_SERVER)/ready)

packages: .venv/ready
	$(BIN)/python -m build --wheel --no-isolation --outdir target/dist client-py
	git archive --prefix=hopfeed/ --output=target/dist/hopfeed-source.tar.gz HEAD

bench: .venv/ready $(PEERS)/pyg/ready $(PEERS)/dgl/ready
	$(USE_RELEASE)
	$(BIN)/python benches/run.py --data .cache/bench --peers $(PEERS) --chart docs/benchmark.svg

# Needs `unshare`, to keep DiskGraph off the network.
bench-single-seed: .venv/ready $(PEERS)/diskgraph/ready
	$(USE_RELEASE)
	$(BIN)/python benches/single_seed.py --data .cache/bench --peers $(PEERS)

# Needs `unshare` too.
bench-relational: .venv/ready $(PEERS)/diskgraph/ready
	$(USE_RELEASE)
	$(BIN)/python benches/relational.py --data .cache/bench --peers $(PEERS)

bench-frames: .venv/ready $(PEERS)/pyg/ready
	$(USE_RELEASE)
	$(BIN)/python benches/frames.py --data .cache/bench --peers $(PEERS)

bench-modes: .venv/ready $(PEERS)/pyg/ready $(PEERS)/dgl/ready
	$(USE_RELEASE)
	$(BIN)/python benches/modes.py --data .cache/bench --peers $(PEERS)

bench-threads: .venv/ready
	$(USE_RELEASE)
	$(BIN)/python benches/threads.py --data .cache/bench

bench-subgraphs: .venv/ready $(PEERS)/pyg/ready $(PEERS)/dgl/ready
	$(USE_RELEASE)
	$(BIN)/python benches/subgraphs.py --data .cache/bench --peers $(PEERS)

# Needs slashdot and ogbl_ddi under HOPFEED_TEST_DATA.
bench-clustering: .venv/ready $(PEERS)/pyg/ready
	$(USE_RELEASE)
	$(BIN)/python benches/clustering.py --data .cache/bench --peers $(PEERS)

# Needs Cora and CiteSeer under HOPFEED_TEST_DATA. Epochs of the large graph are too slow on a CPU.
bench-cluster-shuffle: .venv/ready
	$(USE_RELEASE)
	$(BIN)/python benches/cluster_shuffle.py --data .cache/bench --parts speed
	$(BIN)/python benches/cluster_shuffle.py --data .cache/bench --parts accuracy --shape arxiv

bench-transfer: .venv/ready $(PEERS)/pyg/ready $(PEERS)/dgl/ready
	$(USE_RELEASE)
	$(BIN)/python benches/transfer.py --data .cache/bench --peers $(PEERS)

# Its accuracy part needs Cora under HOPFEED_TEST_DATA.
bench-history: .venv/ready $(PEERS)/dgl/ready
	$(USE_RELEASE)
	$(BIN)/python benches/history.py --data .cache/bench --peers $(PEERS)

# Needs Docker, to cap the memory.
bench-memory: .venv/ready $(PEERS)/pyg/ready
	$(USE_RELEASE)
	$(BIN)/python benches/beyond_memory.py --data .cache/bench --peers $(PEERS)

# Keeps 28 GB of generated input, and needs 30 GB beside it to build a billion edges.
bench-build: .venv/ready $(PEERS)/pyg/ready
	$(USE_RELEASE)
	$(BIN)/python benches/build.py --data .cache/bench --peers $(PEERS)

bench-soak: .venv/ready
	$(USE_RELEASE)
	$(BIN)/python benches/soak.py --data .cache/bench

bench-appends: .venv/ready
	$(USE_RELEASE)
	$(BIN)/python benches/appends.py --data .cache/bench

bench-shards: .venv/ready
	$(USE_RELEASE)
	$(BIN)/python benches/shards.py --data .cache/bench

# Needs inj_cora under HOPFEED_TEST_DATA.
bench-pygod: .venv/ready $(PEERS)/pyg/ready
	$(USE_RELEASE)
	$(BIN)/python benches/outliers.py --data .cache/bench --peers $(PEERS)

bench-inference: .venv/ready $(PEERS)/pyg/ready
	$(USE_RELEASE)
	$(BIN)/python benches/inference.py --data .cache/bench --peers $(PEERS)

fuzz:
	RUSTC_WORKSPACE_WRAPPER=$(CURDIR)/tests/fuzz/instrument.sh cargo build --locked --features fuzz --example fuzz
	mkdir -p .cache/fuzz/corpus
	cd .cache/fuzz && TMPDIR=$(or $(wildcard /dev/shm),/tmp) HOPFEED_FUZZ_CORPUS=corpus \
		../../target/debug/examples/fuzz corpus -max_total_time=$(FUZZ_SECONDS) -timeout=20

# Needs uv.
lock:
	cd client-py && uv pip compile pyproject.toml --extra pygod --extra ray --extra relbench \
		--group dev --universal --python-version 3.11 --no-header --no-annotate --quiet \
		--output-file requirements.txt

# A path file takes the place of an editable install, which would compile the workspace.
.venv/ready: client-py/requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-deps --requirement client-py/requirements.txt
	echo $(CURDIR)/client-py/src > "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/hopfeed.pth"
	touch $@

$(PEERS)/pyg/ready:
	$(MAMBA) create --quiet --yes --prefix $(abspath $(@D)) --channel conda-forge $(PEER_COMMON) \
		"pyg-lib=0.4" "pytorch_geometric=2.7" scipy pytorch_sparse pytorch_cluster pymetis \
		numba scikit-learn
	$(@D)/bin/python -m pip install --quiet pygod==1.1.0 pytorch-frame==0.3.0 relbench==3.0.2
	touch $@

$(PEERS)/diskgraph/ready: .venv/ready
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(@D) kumo-engine==1.0.0
	touch $@

$(PEERS)/dgl/ready:
	$(MAMBA) create --quiet --yes --prefix $(abspath $(@D)) --channel conda-forge $(PEER_COMMON) \
		"dgl=2.3.0=py311*" pydantic pyyaml
	$(@D)/bin/python -m pip install --quiet --no-deps torchdata==0.7.1
	touch $@

$(S3_SERVER)/ready:
	$(MAMBA) create --quiet --yes --prefix $(abspath $(@D)) --channel conda-forge "seaweedfs>=4.18"
	touch $@

$(DEPLOY_TOOLS)/ready:
	$(MAMBA) create --quiet --yes --prefix $(abspath $(@D)) --channel conda-forge \
		docker-compose etcd grpcurl kubernetes-helm kubernetes-server openssl prometheus
	touch $@
