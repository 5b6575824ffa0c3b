# PYTHON only bootstraps uv, and can be any version. uv provides the interpreter that .python-version names.
PYTHON ?= python3
PYTHON_VERSION := $(shell cat .python-version)
UV := .uv/bin/uv
BIN := .venv/bin
LOCK := requirements.lock
INSTALL := $(UV) pip install --quiet --compile-bytecode --python $(BIN)/python --constraints $(LOCK) --build-constraints $(LOCK)
# Trust the certificates of the operating system, which an index behind a proxy needs.
export UV_SYSTEM_CERTS ?= true
FILE ?= real_or_clone/example.opus
# The recipe reads the name from the environment, so that no file name is ever parsed as a command.
export DEMO_FILE := $(value FILE)
unexport FILE

.PHONY: demo detector test lint browser lock FORCE

demo: .venv/.installed
	@$(BIN)/real-or-clone check -- "$$DEMO_FILE"

# Adapts the detector of 0.2.0 to MANIFEST and SOUNDS, puts it in the package, and scores it on the test rows.
detector: .venv/.installed
	mkdir -p runs/base
	git archive b13dc62:real_or_clone/default_detector | tar -x -C runs/base
	$(BIN)/python train_accelerate.py --data "$$MANIFEST" --sounds "$$SOUNDS" --output runs/default \
		--init-from runs/base --feature-cache runs/features --train-on-validation --cached-views 3 --voice-size 128
	$(BIN)/python -m real_or_clone.make_default runs/default
	$(BIN)/real-or-clone evaluate "$$MANIFEST" --sounds "$$SOUNDS" --output runs/report \
		--channel all --channel-clips 100 --verifier none --by collection --by note --by commercial
	cp runs/report/evaluation.json real_or_clone/default_detector/

test: lint browser
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The web page is tested in Chromium. With Debian's come the FFmpeg that `datasets` decodes with and an AMR encoder.
browser: .venv/.installed-dev
	@command -v chromium >/dev/null || command -v chromium-browser >/dev/null || command -v google-chrome >/dev/null || \
	if [ "$$(id -u)" = 0 ] && grep -qs '^ID=debian' /etc/os-release; then \
		apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq chromium ffmpeg libopencore-amrnb0 >/dev/null; \
	else \
		$(BIN)/playwright install chromium; \
	fi

# Pins the newest versions that pyproject.toml allows, for every platform, without index URLs.
lock: | $(UV)
	$(UV) pip compile --quiet --upgrade --universal --no-header --no-annotate --python-version $(PYTHON_VERSION) \
		--extra dev --output-file $(LOCK) pyproject.toml

# Outside the checkout, because pyenv's python3 fails here if it lacks the version in .python-version.
$(UV):
	cd / && $(PYTHON) -m venv "$(CURDIR)/.uv"
	.uv/bin/pip install --quiet --constraint $(LOCK) uv

# Replaces an environment of another Python version, or one whose interpreter no longer exists.
.venv/pyvenv.cfg: FORCE | $(UV)
	@$(BIN)/python --version 2>/dev/null | grep -qF "Python $(PYTHON_VERSION)." || \
		{ rm -rf .venv && $(UV) venv --quiet --python $(PYTHON_VERSION) .venv; }

.venv/.installed: .venv/pyvenv.cfg pyproject.toml $(LOCK)
	$(INSTALL) --editable .
	@touch $@

.venv/.installed-dev: .venv/pyvenv.cfg pyproject.toml $(LOCK)
	$(INSTALL) --editable ".[dev]"
	@touch $@ .venv/.installed
