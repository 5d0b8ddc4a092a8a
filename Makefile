PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
TUTORIALS := $(basename $(notdir $(wildcard docs/tutorials/*.md)))
TESTED ?= $(BIN)/python
PYTEST = MALLOC_ARENA_MAX=2 "$(TESTED)" -m pytest -n 2 --dist loadgroup
# TensorFlow never frees what XLA has compiled, so `test-all` takes three rounds of processes.
FIRST := tests/test_models.py tests/test_examples.py tests/data tests/saving tests/sharpness
SECOND := tests/posterior tests/likelihoods tests/bounds tests/jacobian
# Installed modules are compiled only when they are first imported, so that must be kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all lint docs tutorials oldest installs

demo: .venv/examples.installed
	"$(BIN)/python" examples/quickstart.py

test: .venv/dev.installed
	$(PYTEST) -m "not exhaustive"

test-all: .venv/dev.installed
	$(PYTEST) $(FIRST)
	$(PYTEST) $(SECOND)
	$(PYTEST) $(addprefix --ignore=,$(FIRST) $(SECOND))

lint: .venv/dev.installed
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports" --no-cache

docs: .venv/dev.installed
	"$(BIN)/mkdocs" build --strict

# Runs the tutorials in full, and rewrites the output and the pictures that their pages show.
tutorials: .venv/examples.installed
	set -e; cd docs/tutorials; for name in $(TUTORIALS); do \
		"$(BIN)/python" ../../examples/$$name.py > $$name.new; mv $$name.new $$name.txt; \
	done; rm -rf logs
	"$(BIN)/python" docs/include.py

oldest:
	$(PYTHON) tests/installs.py --oldest

installs: .venv/dev.installed
	$(PYTHON) tests/installs.py $(PYTHONS)

.venv/%.installed: pyproject.toml
	test -x "$(BIN)/python" || $(PYTHON) -m venv .venv
	"$(BIN)/python" -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@
