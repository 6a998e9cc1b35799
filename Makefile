PYTHON ?= python3
# MONAI Deploy has no build for Python 3.14. The variable is for those who use pyenv.
DEPLOY_PYTHON ?= PYENV_VERSION=3.13 python3.13
BUNDLE ?= ldct_ddpm
INSTALL = -m pip install --quiet --constraint constraints.txt
CUDA_LIBRARIES = $$(echo $(CURDIR)/.venv-deploy/lib/python3*/site-packages/nvidia/cu13/lib)
DEPLOY = LD_LIBRARY_PATH="$(CUDA_LIBRARIES)$${LD_LIBRARY_PATH:+:$$LD_LIBRARY_PATH}" PATH="$(CURDIR)/.venv-deploy/bin:$$PATH"
export INPUT OUTPUT BUNDLE

.PHONY: demo test lint recordings deploy test-deploy package

demo: .venv/installed
	.venv/bin/ldct demo --overwrite

test: .venv/installed-dev
	.venv/bin/pytest --ignore tests/test_deploy.py

lint: .venv/installed-dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

# After a change to the shipped weights, or to the code that runs them.
recordings: .venv/installed
	.venv/bin/python scripts/record.py

deploy: .venv-deploy/installed
	ulimit -S -s 32768; $(DEPLOY) python -m ldct_ext.deploy --input "$${INPUT:?give INPUT=FOLDER}" --output "$${OUTPUT:?give OUTPUT=FOLDER}" --bundle "$$BUNDLE"

test-deploy: .venv/installed-dev .venv-deploy/installed
	.venv/bin/pytest tests/test_deploy.py

# The packager copies one folder into the image, so that folder holds the package itself.
package: .venv-deploy/installed
	rm -rf build/deploy build/models
	$(DEPLOY) ldct bundle "$$BUNDLE" build/models/denoiser
	.venv-deploy/bin/python $(INSTALL) --no-deps --target build/deploy .
	cp ldct_ext/deploy/__main__.py ldct_ext/deploy/requirements.txt build/deploy
	.venv-deploy/bin/python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" >> build/deploy/requirements.txt
	$(DEPLOY) monai-deploy package build/deploy --config ldct_ext/deploy/app.yaml --models build/models \
		--tag ldct:0.6.0 --platform x86_64 --sdk monai-deploy $(PACKAGE_OPTIONS)

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	.venv/bin/python $(INSTALL) --editable .
	touch $@

# The second line's packages are oracles and peers. Their own requirements would replace PyTorch or MONAI.
.venv/installed-dev: .venv/installed
	.venv/bin/python $(INSTALL) --editable '.[mlflow,itk,pacs,dev]'
	.venv/bin/python $(INSTALL) --no-deps piq==0.8.0 monai-generative==0.2.3 ldct-benchmark==0.0.15
	touch $@

# An environment of its own: without libcudart on the path, the SDK breaks `import monai`.
.venv-deploy/installed: pyproject.toml constraints.txt ldct_ext/deploy/requirements.txt
	$(DEPLOY_PYTHON) -m venv .venv-deploy
	.venv-deploy/bin/python $(INSTALL) --editable . --requirement ldct_ext/deploy/requirements.txt
	touch $@
