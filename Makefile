# Every target first sets up .venv, unless python3 already has what the tests need, as on most GPU machines.
# To choose an environment yourself: make test PYTHON=python
NEEDED := torch triton numpy pytest xdist pytest_benchmark hypothesis matplotlib
EQUIPPED = $(shell python3 -c "import importlib.util as u; print(all(map(u.find_spec, '$(NEEDED)'.split())))")
ifndef PYTHON
PYTHON := $(if $(or $(wildcard .venv/installed),$(filter lint example,$(MAKECMDGOALS)),$(filter-out True,$(EQUIPPED))),.venv/bin/python,python3)
endif
ENVIRONMENT := $(if $(filter .venv/%,$(PYTHON)),.venv/installed)
PEERS := OpenNMT-py==3.5.1 joeynmt==2.3.0 eole==0.6.4 pytorch-nlp==0.5.0 speechbrain==1.1.2 torchaudio==2.11.1 \
  espnet==202611 python-doctr==1.1.0 yoyodyne==0.5.27
BENCHMARK_OPTIONS := --verbose --tb=short --benchmark-max-time=0.4 --benchmark-columns=median,iqr,rounds --benchmark-sort=mean
# The results that the README shows. `make report` rewrites their tables and draws its chart.
PUBLISHED := benchmarks/results/0.3.0/nvidia-h200

.PHONY: demo test test-architectures test-peers test-reading lint gpu-check sanitize bench bench-peers report host-time host-time-peers kernel-report tune example

demo: $(ENVIRONMENT)
	$(PYTHON) -m luong_fused

.venv/installed: pyproject.toml setup.py
	python3 -m venv .venv
	.venv/bin/python -m pip install --editable ".[dev]"
	touch $@

# The released packages that fuse knows, without their dependencies. eole's models cannot be built without pydantic.
# ESPnet and yoyodyne declare an older Python than the latest, but the modules that the tests load run on it.
build/peers/installed: Makefile $(ENVIRONMENT)
	$(PYTHON) -m pip install --quiet --upgrade --target build/peers --no-compile --no-deps --ignore-requires-python $(PEERS)
	$(PYTHON) -m pip install --quiet --upgrade --target build/peers pydantic
	touch $@

test: $(ENVIRONMENT)
	$(PYTHON) -m pytest --quiet --numprocesses auto --dist worksteal --benchmark-disable -m "not architectures" $(ARGS)

test-architectures: $(ENVIRONMENT)
	$(PYTHON) -m pytest --quiet --numprocesses auto --dist worksteal -m architectures tests/test_compilation.py $(ARGS)

test-peers: build/peers/installed
	PYTHONPATH=build/peers $(PYTHON) -m pytest --quiet --numprocesses auto tests/test_released_*.py $(ARGS)

# fuse reads bytecode, which differs between versions of Python. These tests need no torch, so they can run on the oldest.
build/python3.12/bin/python:
	micromamba create --yes --quiet --prefix build/python3.12 --channel conda-forge python=3.12 pytest

test-reading: build/python3.12/bin/python
	$< -m pytest --quiet --noconftest tests/test_bytecode.py $(ARGS)

lint: $(ENVIRONMENT)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

gpu-check: $(ENVIRONMENT)
	$(PYTHON) -m tools.gpu_check $(ARGS)

sanitize: $(ENVIRONMENT)
	$(PYTHON) -m tools.gpu_check --stage sanitizers --report runs/sanitize.md $(ARGS)

bench: $(ENVIRONMENT)
	$(PYTHON) -m pytest benchmarks $(BENCHMARK_OPTIONS) $(ARGS)
	$(PYTHON) -m benchmarks.report

bench-peers: build/peers/installed
	PYTHONPATH=build/peers $(PYTHON) -m pytest benchmarks/test_released.py $(BENCHMARK_OPTIONS) --full \
	  --disable-warnings --results runs/peers.jsonl $(ARGS)
	$(PYTHON) -m benchmarks.report runs/peers.jsonl

report: $(ENVIRONMENT)
	$(PYTHON) -m benchmarks.report $(or $(ARGS),$(PUBLISHED)/speed.jsonl $(PUBLISHED)/peers.jsonl --chart docs/speed.png)

host-time: $(ENVIRONMENT)
	$(PYTHON) -m tools.host_time

host-time-peers: build/peers/installed
	PYTHONPATH=build/peers $(PYTHON) -m tools.released_host_time $(ARGS)

kernel-report: $(ENVIRONMENT)
	$(PYTHON) -m tools.kernel_report $(ARGS)

tune: $(ENVIRONMENT)
	$(PYTHON) -m tools.tune $(ARGS)

example: $(ENVIRONMENT)
	$(PYTHON) -m examples.pronounce train $(ARGS)
	$(PYTHON) -m examples.pronounce decode attention thoughtfully triton --beam 5 --heat-map runs/alignment.png
