PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
# The text classifier needs KerasHub and a file of labelled text, so it is run by itself.
TUTORIALS := $(filter-out text_classifier,$(basename $(notdir $(wildcard docs/tutorials/*.md))))
TESTED ?= $(BIN)/python
PYTEST = MALLOC_ARENA_MAX=2 "$(TESTED)" -m pytest -n 2 --dist loadgroup
# TensorFlow never frees what XLA has compiled, so `test-all` takes three rounds of processes.
FIRST := tests/test_models.py tests/test_examples.py tests/data tests/saving tests/sharpness
SECOND := tests/posterior tests/likelihoods tests/bounds tests/jacobian
# Installed modules are compiled only when they are first imported, so that must be kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-hub test-all lint docs tutorials oldest installs

demo: .venv/examples.installed
	"$(BIN)/python" examples/quickstart.py

test: .venv/dev.installed
	$(PYTEST) -m "not exhaustive"

test-hub: .venv/hub.installed
	.venv/hub/bin/python -m pytest tests/hub

test-all: test-hub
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

# KerasHub 0.32 fails with Keras 3.16 and with tokenizers 1. This environment overlays `.venv`.
.venv/hub.installed: .venv/dev.installed
	"$(BIN)/python" -m venv .venv/hub
	"$(BIN)/python" -c "import site; print(f'import site; site.addsitedir({site.getsitepackages()[0]!r})')" \
		> "$$(.venv/hub/bin/python -c 'import site; print(site.getsitepackages()[0])')/dev.pth"
	.venv/hub/bin/python -m pip install --quiet --no-compile "keras-hub>=0.32" "keras<3.16" "tokenizers<1"
	touch $@

.venv/%.installed: pyproject.toml
	test -x "$(BIN)/python" || $(PYTHON) -m venv .venv
	"$(BIN)/python" -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@
