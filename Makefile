# The tests need h5py and dm-tree, which have no builds for Python 3.15. The demo runs on either.
PYTHON ?= $(firstword $(shell command -v python$$(cat .python-version)) python3)
BIN := $(CURDIR)/.venv/bin
INSTALLED := .venv/installed
LINKS := build/links

.PHONY: demo study test lint benchmark

demo: $(INSTALLED)
	$(BIN)/mbrl train cartpole-swingup --steps 5000 --out runs/demo
	$(BIN)/mbrl run cartpole-swingup --model runs/demo --episodes 3
	@$(BIN)/mbrl run cartpole-swingup --model runs/demo --episodes 1 --video runs/demo.mp4 \
		|| echo "The video was skipped."

study: $(INSTALLED)
	$(BIN)/mbrl study cheetah-run --models simulator --planners random-shooting icem \
		--horizons 1 4 12 40 --seeds 4 --budget 40 --episode-steps 500 --out runs/study

test: lint
	$(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist loadfile

# mypy and import-linter cannot follow package_dir, so they read a directory of links that is laid
# out like the installed package.
lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf $(LINKS)/mbrl && mkdir -p $(LINKS)/mbrl
	ln -s $(CURDIR)/mbrl/* $(addprefix $(CURDIR)/,planners models experiments) $(LINKS)/mbrl
	cd $(LINKS) && $(BIN)/mypy --config-file $(CURDIR)/pyproject.toml -p mbrl
	cd $(LINKS) && $(BIN)/lint-imports --no-cache $(CURDIR)/pyproject.toml

# mbrl-lib is also imported as `mbrl`, so it gets its own directory and process.
build/peers: $(INSTALLED)
	$(BIN)/pip install -q --upgrade --target $@ --no-deps -r benchmarks/peers.txt

benchmark: build/peers
	$(BIN)/python benchmarks/ensemble_speed.py
	$(BIN)/python benchmarks/sweep.py
	$(BIN)/python benchmarks/planet_speed.py
	$(BIN)/python benchmarks/mppi_speed.py
	$(BIN)/python benchmarks/simulator_speed.py
	$(BIN)/python benchmarks/log_loading.py

# setup.cfg says why dm-control goes without its dependencies, and ogbench would bring them.
$(INSTALLED): setup.cfg constraints.txt .python-version
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	$(BIN)/pip install -q -c constraints.txt --no-deps dm-control ogbench
	touch $@
