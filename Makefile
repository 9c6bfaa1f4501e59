PYTHON_VERSION := $(shell cat .python-version)
PYTHONS ?= $(abspath $(BIN))/python
VENV ?= .venv
EXTRAS ?= dev
BIN = $(VENV)/bin
PIP_INSTALL = $(BIN)/python -m pip --disable-pip-version-check install --quiet
UV_INSTALL = uv pip install --quiet --python $(BIN)/python
INSTALL := $(if $(shell uv --version 2>/dev/null),$(UV_INSTALL),$(PIP_INSTALL))

# Static tools find the three folders as one package only in a strict editable install, which
# links each file. So the stamp is named after the list of files, and a new file installs again.
FILES := $(shell find runner cluster strategies -name '*.py' -o -name '*.pyi' -o -name '*.html')
INSTALLED := $(VENV)/installed-$(firstword $(shell echo $(EXTRAS) $(sort $(FILES)) | cksum))
EDITABLE = $(INSTALL) --config-settings editable_mode=strict --editable
# tests/conftest.py assigns the groups and their order.
PYTEST = $(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder
DEMO := results/demo-$(shell date +%Y%m%d-%H%M%S)

# The tests start many processes, which would each compile their imports without cached bytecode.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: venv install settings demo lint kernels test test-fast installs bench

install: $(INSTALLED)

venv:
	@scripts/create-venv $(PYTHON_VERSION) $(VENV)

$(INSTALLED): pyproject.toml | venv
	$(EDITABLE) ".[$(EXTRAS)]"
	rm -f $(VENV)/installed-*
	touch $@

settings: install
	$(BIN)/python docs/make_settings.py

demo: install
	$(BIN)/lowlands fit examples/wells.csv --target flow --out $(DEMO)/fit
	$(BIN)/lowlands run examples/wells.csv --target flow --seconds 10 --out $(DEMO)/run

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p lowlands

# Fills Numba's cache once. Otherwise each of the first test processes compiles the same kernels.
kernels: install
	$(BIN)/python -c "import lowlands as ll; ll.NetworkRegressor(effort=0.01).fit([[x] for x in range(20)], range(20))"

test: install
	$(MAKE) --no-print-directory --jobs 2 lint kernels
	$(PYTEST) $(ARGS)

test-fast: kernels
	$(PYTEST) -m "not (slow or ray or cluster)" $(ARGS)

installs: install
	LOWLANDS_PYTHONS="$(PYTHONS)" $(BIN)/pytest tests/project/test_installation.py $(ARGS)

# NGBoost needs lifelines, which would take pandas back to 2; the parts in use work with 3.
bench: install
	$(EDITABLE) ".[dev,bench]"
	$(if $(shell command -v nvidia-smi),$(EDITABLE) ".[gpu]" "jax[cuda13]")
	$(INSTALL) autograd autograd-gamma formulaic sympy tqdm
	$(INSTALL) --no-deps lifelines ngboost
	$(BIN)/python -m benchmarks $(ARGS)
