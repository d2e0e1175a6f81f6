# Three environments, since RLlib pins gymnasium:
#   .venv         everything, with gymnasium 1.2.2
#   .venv-newest  the core and the report, with the newest releases; the demo runs here
#   .venv-oldest  the core, with the lowest versions that pyproject.toml declares
PYTHON ?= python3
FOLDERS := utils kernels events connectors checkpoints traces adapters handlers cli
PACKAGES := $(addprefix rlbus.,$(FOLDERS))
EXTRAS := atari,mlflow,optuna,pettingzoo,ray,report,rllib,rsl-rl,sb3,tensorboard,torch,video,wandb
# Only to collect the frameworks' tests takes seconds.
FRAMEWORKS := examples $(addprefix adapters/,ray rllib rsl_rl sb3 torch)
CORE := -q -n 2 $(addprefix --ignore=tests/,$(FRAMEWORKS))
QUICK := $(CORE) -m "not slow"
# The networks are tiny, so more threads only wait for each other.
export OPENBLAS_NUM_THREADS ?= 1
RUN := runs/ppo_cartpole

.PHONY: demo check test lint docs test-extras bench soak chromium
.DELETE_ON_ERROR:
.SECONDARY:

demo: .venv-newest/.linked
	rm -f $(RUN)/trace.jsonl
	.venv-newest/bin/python examples/ppo_cartpole.py --out $(RUN)
	.venv-newest/bin/rlbus summary $(RUN)/trace.jsonl
	.venv-newest/bin/rlbus report $(RUN)/trace.jsonl -o $(RUN)/report.html

check: lint
	.venv/bin/pytest $(CORE) -m "not slow and not thorough" --hypothesis-profile=brief

# The slow tests run once. The quick ones also run on other versions and on the generic kernels.
test: lint docs chromium .venv-newest/.linked .venv-oldest/.linked
	.venv/bin/pytest -q --doctest-modules -o consider_namespace_packages=true --pyargs $(PACKAGES)
	.venv-oldest/bin/pytest $(QUICK)
	RLBUS_KERNELS=compiled .venv-newest/bin/pytest $(QUICK)
	RLBUS_KERNELS=generic .venv/bin/pytest $(QUICK)
	.venv/bin/pytest -q -m "not extras"

docs: .venv/.linked
	.venv/bin/sphinx-build -q -E --fail-on-warning -d build/doctrees docs build/site
	@echo "The site is build/site/index.html"

lint: .venv/.linked
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy $(addprefix -p ,$(PACKAGES))
	.venv/bin/lint-imports --no-cache

test-extras: .venv/.linked
	.venv/bin/pytest -v tests/test_install.py

bench: .venv/.linked .venv/.peers
	.venv/bin/python benchmarks/run.py

soak: .venv/.linked
	.venv/bin/python benchmarks/soak.py

# The report is tested in a real browser.
chromium:
	@command -v chromium >/dev/null || { apt-get update -qq && \
		DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends chromium; } \
		|| { echo "The tests need chromium on the PATH: please install it."; exit 1; }

%/bin/pip:
	$(PYTHON) -m venv $*
	$*/bin/python -m pip install -q --upgrade pip

.venv/.installed: pyproject.toml | .venv/bin/pip
	.venv/bin/pip install -q torch==2.13.0
	.venv/bin/pip install -q --group dev ".[$(EXTRAS)]"
	touch $@

.venv/.peers: .venv/.installed
	.venv/bin/pip install -q --group peers
	touch $@

.venv-newest/.installed: pyproject.toml | .venv-newest/bin/pip
	.venv-newest/bin/pip install -q --upgrade --upgrade-strategy eager --group test ".[report]"
	touch $@

.venv-oldest/.installed: pyproject.toml | .venv-oldest/bin/pip
	sed -n '/^dependencies/,/^]/s/ *"\(.*\)>=\(.*\)",/\1==\2/p' pyproject.toml > .venv-oldest/pins.txt
	.venv-oldest/bin/pip install -q --group test -r .venv-oldest/pins.txt
	touch $@

# A strict editable install links each file, so it is repeated when a folder gains or loses one.
# It also compiles the kernels.
%/.linked: %/.installed setup.py $(wildcard kernels/*.[ch]) \
		$(shell find $(FOLDERS) -type d -not -name __pycache__)
	$*/bin/pip install -qq --no-deps -e . --config-settings editable_mode=strict
	touch $@
