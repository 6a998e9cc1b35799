import os

import pytest
from hypothesis import settings
from samples import ct_series

from ldct_ext.apps.cli import main

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ.pop("MLFLOW_TRACKING_URI", None)
settings.register_profile("quick", max_examples=20, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture
def ldct(capsys):
    """Run the command line in this process. Returns its output, or with fails=True its error."""

    def run(*arguments, fails=False):
        words = [str(argument) for argument in arguments]
        if not fails:
            main(words)
            return capsys.readouterr().out
        with pytest.raises(SystemExit) as exit_info:
            main(words)
        assert isinstance(exit_info.value.code, str)
        return exit_info.value.code

    return run


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def routine(tmp_path_factory):
    """Routine-dose scans of three patients."""
    root = tmp_path_factory.mktemp("routine")
    for number in range(3):
        ct_series(root / str(number), noise=10, PatientID=f"HEADER-ID-{number}")
    return root
