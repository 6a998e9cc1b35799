"""The entry of a `monai.bundle run`: the one place that looks for the running config, and checks its settings."""

import difflib
import inspect
import json
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser, ConfigWorkflow

from ldct_ext.bundle.files import Config, read_json
from ldct_ext.bundle.loading import plain_errors, users_error
from ldct_ext.denoiser.memory import reuse_freed_memory
from ldct_ext.errors import InputError

REFERENCE = re.compile(r"@(\w+(?:#\w+)?)")
SWITCHES = ("raw", "overwrite", "mlflow", "amp", "bfloat16", "invert")
ALWAYS_KNOWN = {"initialize", "finalize", "input_format"}


@dataclass
class RunningConfig:
    parser: ConfigParser
    bundle: Path  # whose config is run

    @property
    def settings(self) -> Config:
        """The config as plain data, with its overlays and overrides."""
        config = {key: value for key, value in self.parser.get().items() if key != "_meta_"}
        return json.loads(json.dumps(config, default=str))

    def build(self, name: str) -> Any:
        return self.parser.get_parsed_content(name)


@contextmanager
def running_config(base: str) -> Iterator[RunningConfig]:
    """The config whose expression called us. On the command line, bad input ends the run with one line."""
    from_command_line = getattr(sys.modules["__main__"], "__package__", None) == "monai.bundle"
    if from_command_line:
        reuse_freed_memory()
        for handler in logging.getLogger().handlers:
            handler.addFilter(_is_not_users_error)
    try:
        with plain_errors():
            workflow = _running_workflow()
            config = RunningConfig(workflow.parser, workflow.config_root_path.parent)
            original = workflow.config_root_path / base
            _check_names(config.settings, read_json(original) if original.exists() else config.settings)
            yield config
    except InputError as error:
        if from_command_line:
            raise SystemExit(f"error: {error}") from None
        raise


def _is_not_users_error(record: logging.LogRecord) -> bool:
    """Ignite and MONAI log an error at each level that it passes, and pydicom each decoder's, with a traceback."""
    error = sys.exception()
    return not (error and record.levelno >= logging.ERROR and (users_error(error) or record.name.startswith("pydicom")))


def _running_workflow() -> ConfigWorkflow:
    """MONAI gives a config no way to refer to itself as a whole, so its workflow is found among the callers."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if isinstance(workflow := frame.f_locals.get("self"), ConfigWorkflow):
            return workflow
    raise InputError("this config must be run by `python -m monai.bundle run` or by MONAI's ConfigWorkflow")


def _names(config: Config) -> set[str]:
    return {*config, *(f"{part}#{key}" for part in ("train", "validate") for key in config.get(part, []))}


def _check_names(settings: Config, base: Config) -> None:
    """MONAI accepts a mistyped name in silence. Each must be known to the base config, or be used by another."""
    used = set(REFERENCE.findall(json.dumps(settings).replace("::", "#")))
    known = _names(base) | used | {name.split("#")[0] for name in used} | ALWAYS_KNOWN
    for name in sorted(_names(settings) - known):
        close = difflib.get_close_matches(name, known, 1)
        raise InputError(f"unknown setting '{name}'" + (f": did you mean '{close[0]}'?" if close else ""))
    for name in SWITCHES:
        # The command line leaves "false" a string, which is true.
        if settings.get(name, False) not in (True, False, None):
            raise InputError(f"--{name} takes True or False, not {settings[name]!r}")
