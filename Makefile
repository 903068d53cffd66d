# Every NAME=value on the command line goes to the notebooks as a parameter: make paper SEEDS=50

# Any Python installs uv, and uv finds or downloads the version that the project needs.
PYTHON ?= python3
PYTHON_VERSION := $(shell cat .python-version)

# The CARLA client must match the server's version, and has no build for Python 3.13 or later.
CARLA_CLIENT ?= carla==0.9.16
CARLA_PYTHON ?= 3.12

# An active conda environment is used only if it was created from this clone's environment.yml,
# with the required version of Python.
CONDA := $(shell cd "$${CONDA_PREFIX:-/nowhere}" 2>/dev/null && [ ! -d condabin ] && \
	ls conda-meta/nbval-*.json >/dev/null 2>&1 && \
	grep -lxF "$$(cd "$$OLDPWD" && pwd -P)" lib/python$(PYTHON_VERSION)*/site-packages/*cpcore*.pth 2>/dev/null)
ifeq ($(CONDA),)
PY := .venv/bin/python
UV := .tools/bin/python -m uv --quiet
UV_TARGET := .tools/bin/uv
ENVIRONMENT_TARGET := venv
CONSTRAINTS := --constraints requirements.lock --build-constraints requirements.lock
else
PY := "$$CONDA_PREFIX"/bin/python
UV := "$$CONDA_PREFIX"/bin/uv --quiet
endif
PIP := $(UV) pip install --python $(PY)
INSTALL := $(PIP) $(CONSTRAINTS) --editable

# Every notebook starts an interpreter, which would otherwise compile all its imports again.
unexport PYTHONDONTWRITEBYTECODE

# $(call create_venv,DIRECTORY,VERSION) replaces an environment that is missing, broken or built on
# another Python. PYENV_VERSION makes that version visible to uv where pyenv provides it.
create_venv = $(1)/bin/python -V 2>/dev/null | grep -qwF 'Python $(2)' || \
	PYENV_VERSION=$(2) $(UV) venv --clear --force --seed --no-project --python $(2) $(1)

# Values stay text: neither make nor the shell expands them.
ARGUMENT_NAMES := $(foreach name,$(.VARIABLES),$(if $(filter command,$(origin $(name))),$(name)))
ARGUMENT_NAMES := $(sort $(filter-out PYTHON CARLA_CLIENT CARLA_PYTHON,$(ARGUMENT_NAMES)))
PARAMETERS := $(foreach name,$(ARGUMENT_NAMES),'$(name)=$(subst ','\'',$(value $(name)))')
MAKEOVERRIDES :=
unexport $(ARGUMENT_NAMES) PARAMETERS

# Extras that only some parameter values need.
EXTRAS := $(if $(filter cuda,$(value BACKEND)),cuda) $(if $(value SCHEDULER),dask)
SIMULATOR_SCHEME := $(firstword $(subst :, ,$(value SIMULATOR)))
EXTRAS += $(if $(filter sumo %.sumocfg,$(SIMULATOR_SCHEME) $(lastword $(value SIMULATOR))),sumo)
COMMA := ,
EXTRAS_SUFFIX := $(subst $() ,,$(addprefix $(COMMA),$(EXTRAS)))

# The CARLA client has builds for x86-64 Linux. An interpreter that the user names takes precedence.
ifeq ($(CPCORE_CARLA_PYTHON)$(shell uname -sm),Linux x86_64)
export CPCORE_CARLA_PYTHON := $(CURDIR)/.venv-carla/bin/python
CARLA_TARGET := carla
endif

.PHONY: help paper beyond v2v4real bench figures fit hybrid scenes lab test test-browser
.PHONY: install lint test-python venv carla lock clean

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "make %-13s %s\n", $$1, $$2 }' Makefile
	@echo "Parameters follow the target: make paper SEEDS=50 ONLY=06,07. See docs/reproduction.md."

paper: $(ENVIRONMENT_TARGET) ## Reproduce the paper: every table and figure, and a verdict on each claim
	$(INSTALL) '.[paper$(EXTRAS_SUFFIX)]'
	$(PY) notebooks/run.py paper $(PARAMETERS)

beyond: $(ENVIRONMENT_TARGET) ## Run our extensions of the paper
	$(INSTALL) '.[paper$(EXTRAS_SUFFIX)]'
	$(PY) notebooks/run.py beyond $(PARAMETERS)

v2v4real: $(ENVIRONMENT_TARGET) ## Score the methods on V2V4Real's recorded detections: DATA=directory
	$(INSTALL) '.[paper]'
	$(PY) notebooks/run.py v2v4real $(PARAMETERS)

# particles requires numpy 1 but runs under numpy 2, so it cannot be in the lock.
bench: $(ENVIRONMENT_TARGET) ## Time cpcore beside its peers
	$(INSTALL) '.[bench$(EXTRAS_SUFFIX)]'
	$(PIP) --no-deps particles==0.4
	$(PY) notebooks/run.py benchmarks $(PARAMETERS)
	$(PY) notebooks/benchmarks/manual.py

figures: $(ENVIRONMENT_TARGET) ## Redraw every figure from the stored results, without simulating
	$(INSTALL) '.[paper]'
	$(PY) notebooks/run.py figures $(PARAMETERS)

fit: $(ENVIRONMENT_TARGET) ## Search again for the settings that the paper leaves open
	$(INSTALL) '.[paper$(EXTRAS_SUFFIX)]'
	$(PY) notebooks/run.py fit $(PARAMETERS)

hybrid: $(if $(filter carla,$(SIMULATOR_SCHEME)),$(CARLA_TARGET))
hybrid: $(ENVIRONMENT_TARGET) ## Drive a vehicle through virtual traffic: VEHICLE=drive.nmea SIMULATOR=sumo
	$(INSTALL) '.[paper$(EXTRAS_SUFFIX)]'
	$(PY) notebooks/run.py hybrid $(PARAMETERS)

scenes: $(ENVIRONMENT_TARGET) ## Generate the default scene again with SUMO
	$(INSTALL) '.[sumo]'
	$(PY) -m cpcore.world.roundabout

lab: $(ENVIRONMENT_TARGET) ## Open the notebooks in JupyterLab
	$(INSTALL) '.[lab]'
	$(PY) -m jupyterlab --notebook-dir=. --ServerApp.default_url=/lab/tree/notebooks

test: lint test-python ## Lint, check types, run the tests, and check the notebooks' headline numbers

install: $(ENVIRONMENT_TARGET) $(CARLA_TARGET) ## Install everything that the tests need
	$(INSTALL) '.[test]'

lint: install ## Run ruff and mypy
	$(PY) -m ruff check
	$(PY) -m ruff format --check
	$(PY) -m mypy

test-python: install
	$(PY) -m pytest -n auto --maxprocesses 8 --dist loadfile --nbval-lax --nbval-current-env \
		--ignore tests/browser tests notebooks

test-browser: $(ENVIRONMENT_TARGET) ## Test the explorer in JupyterLab; needs Chromium
	$(INSTALL) '.[browser,test]'
	$(PY) -m pytest tests/browser

venv: $(UV_TARGET)
	@$(call create_venv,.venv,$(PYTHON_VERSION))

carla: $(UV_TARGET) ## Set up the CARLA client: CARLA_CLIENT=carla==0.9.15 CARLA_PYTHON=3.10
	@$(call create_venv,.venv-carla,$(CARLA_PYTHON))
	$(UV) pip install --python .venv-carla/bin/python '$(CARLA_CLIENT)'

lock: $(UV_TARGET) ## Lock the latest release of every dependency in requirements.lock
	printf 'editables\nhatchling\nuv\n' | $(UV) pip compile pyproject.toml - --all-extras --upgrade \
		--universal --python-version $(PYTHON_VERSION) --no-header --no-annotate -o requirements.lock

clean: ## Remove caches and unfinished runs; results, finished runs and .venv stay
	rm -rf runs/unfinished-* .tools dist .hypothesis .mypy_cache .pytest_cache .ruff_cache
	find cpcore notebooks tests -name __pycache__ -prune -exec rm -rf {} +

# In the clone, pyenv's python3 would fail unless pyenv has the version in .python-version.
.tools/bin/uv: requirements.lock
	$(if $(findstring /,$(PYTHON)),,directory="$$PWD" && cd / && )$(PYTHON) -m venv --clear "$${directory:-.}/.tools"
	.tools/bin/python -m pip install --quiet --constraint requirements.lock uv
