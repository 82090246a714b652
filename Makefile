# uv creates each environment with the Python that .python-version names, and downloads that Python if it is missing.
UV := .venv-uv/bin/uv
BIN := .venv/bin
TEST_EXTRAS := box2d,gif,mujoco,onnx,ray,tensorboard

.PHONY: demo test bench docs

demo: .venv/plain-installed
	$(BIN)/python examples/demo.py

test: .venv/dev-installed .venv-brax/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/ty check
	$(BIN)/lint-imports
	$(BIN)/mkdocs build --strict --quiet
	.venv-brax/bin/pytest -q tests/simulators -k brax
	$(BIN)/pytest -q -n 2 --dist worksteal

bench: .venv/dev-installed
	$(BIN)/python benchmarks/race.py

docs: .venv/dev-installed
	$(BIN)/mkdocs serve

$(UV):
	python3 -m venv .venv-uv
	.venv-uv/bin/pip install --quiet uv

%/pyvenv.cfg: .python-version | $(UV)
	$(UV) venv --quiet --clear $* || { echo "Install Python $$(cat .python-version) on PATH, and run make again."; exit 1; }

.venv/plain-installed: pyproject.toml .venv/pyvenv.cfg
	$(UV) pip install --quiet --python .venv --editable .
	touch $@

# gymnax caps JAX and Gymnasium but works with their latest releases, so its requirements are not applied.
.venv/dev-installed: pyproject.toml .venv/pyvenv.cfg
	$(UV) pip install --quiet --python .venv --upgrade --editable ".[$(TEST_EXTRAS)]" --group dev
	$(UV) pip install --quiet --python .venv --upgrade --no-deps gymnax
	touch $@

# Brax needs MuJoCo 3, so its tests have an environment of their own.
.venv-brax/installed: pyproject.toml .venv-brax/pyvenv.cfg
	$(UV) pip install --quiet --python .venv-brax --upgrade --editable ".[brax]" --group test
	touch $@
