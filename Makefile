# Three environments, since RLlib pins gymnasium:
#   .venv         everything, with gymnasium 1.2.2
#   .venv-newest  the core and the report, with the newest releases; the demo runs here
#   .venv-oldest  the core, with the lowest versions that pyproject.toml declares
PYTHON ?= python3
FOLDERS := utils kernels events connectors checkpoints traces adapters handlers front cli
EXTRAS := atari,import,jax,mlflow,optuna,pettingzoo,ray,report,rllib,rsl-rl,sb3,tensorboard,torch,trl,video,wandb
# Only to collect the frameworks' tests takes seconds.
FRAMEWORKS := examples $(addprefix adapters/,jax ray rllib rsl_rl sb3 torch trl)
CORE := -q -n 2 $(addprefix --ignore=tests/,$(FRAMEWORKS))
QUICK := $(CORE) -m "not slow" --hypothesis-profile=brief
# The networks are tiny, so more threads only wait for each other.
export OPENBLAS_NUM_THREADS ?= 1
export OMP_NUM_THREADS ?= 1
RUN := runs/ppo_cartpole

.PHONY: demo check test installs doctests test-oldest-rsl-rl lint docs test-extras bench soak chromium
.DELETE_ON_ERROR:
.SECONDARY:

demo: .venv-newest/.linked
	rm -rf $(RUN)
	.venv-newest/bin/python examples/ppo_cartpole.py --out $(RUN)
	.venv-newest/bin/rlbus summary $(RUN)
	.venv-newest/bin/rlbus report $(RUN) -o $(RUN)/report.html

check: lint
	.venv/bin/pytest $(CORE) -m "not slow and not thorough" --hypothesis-profile=brief

# Every test runs once in full. The quick ones also run, with fewer examples, on the oldest versions,
# and on the newest with the generic kernels. A file's tests share a process, and so their set-up.
test: installs
	$(MAKE) -j2 --output-sync lint docs doctests test-oldest-rsl-rl
	.venv-oldest/bin/pytest $(QUICK)
	RLBUS_KERNELS=generic .venv-newest/bin/pytest $(QUICK)
	RLBUS_KERNELS=compiled .venv/bin/pytest -q -n 2 --dist loadfile -m "not extras"

installs: chromium .venv/.linked .venv/oldest-rsl-rl/.installed .venv-newest/.linked .venv-oldest/.linked

doctests: .venv/.linked
	.venv/bin/pytest -q --doctest-modules --pyargs rlbus

test-oldest-rsl-rl: .venv/.linked .venv/oldest-rsl-rl/.installed
	PYTHONPATH=.venv/oldest-rsl-rl .venv/bin/pytest -q tests/adapters/rsl_rl

docs: .venv/.linked
	.venv/bin/sphinx-build -q -E --fail-on-warning -d build/doctrees docs build/site
	@echo "The site is build/site/index.html"

lint: .venv/.linked
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy -p rlbus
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

# The lowest rsl_rl that its extra allows, in a folder that goes before the newest on the path.
.venv/oldest-rsl-rl/.installed: .venv/.installed
	rm -rf $(@D)
	.venv/bin/pip install -q --no-deps --target $(@D) \
		$$(sed -n 's/^rsl-rl = ."\(.*\)>=\(.*\)".$$/\1==\2/p' pyproject.toml)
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
