"""Check the settings of a `monai.bundle run`, which on its own accepts any mistyped name in silence."""

import difflib
import inspect
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from monai.bundle import ConfigWorkflow

from ldct_ext.apps.startup import reuse_freed_memory
from ldct_ext.errors import InputError

REFERENCE = re.compile(r"@(\w+)")
SWITCHES = ("raw", "overwrite", "mlflow", "amp", "invert")


def running_workflow() -> ConfigWorkflow:
    """MONAI gives a config no way to refer to itself as a whole, so its workflow is found among the callers."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if isinstance(workflow := frame.f_locals.get("self"), ConfigWorkflow):
            return workflow
    raise InputError("this config must be run by `python -m monai.bundle run` or by MONAI's ConfigWorkflow")


def checked_config(base: str) -> dict[str, Any]:
    """The running config with its overlays and overrides, once every key is known to `base` or used by another."""
    workflow = running_workflow()
    config = {key: value for key, value in workflow.parser.get().items() if key != "_meta_"}
    original = Path(workflow.config_root_path, base)
    known = json.loads(original.read_bytes()) if original.exists() else config
    used = {*known, *REFERENCE.findall(json.dumps(config, default=str)), "initialize", "finalize", "input_format"}
    names = dict.fromkeys(config, used)
    names |= {
        f"{part}#{key}": {f"{part}#{k}" for k in known.get(part, [])}
        for part in ("train", "validate")
        for key in config.get(part, [])
    }
    for name, allowed in names.items():
        if name not in allowed:
            close = difflib.get_close_matches(name, allowed, 1)
            raise InputError(f"unknown setting '{name}'" + (f": did you mean '{close[0]}'?" if close else ""))
    for name in SWITCHES:
        # The command line leaves "false" a string, which is true.
        if config.get(name, False) not in (True, False, None):
            raise InputError(f"--{name} takes True or False, not {config[name]!r}")
    return config


def with_references(config: Mapping[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    """Those keys of the config, and every other that they refer to."""
    chosen = {key: config[key] for key in keys}
    missing = set(REFERENCE.findall(json.dumps(chosen, default=str))) - set(chosen)
    return with_references(config, [*chosen, *missing]) if missing else chosen


@contextmanager
def plain_errors() -> Iterator[None]:
    """Raise the user's error itself, where MONAI has wrapped it in those of each component above it."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, InputError):
            if isinstance(cause, TypeError) and "unexpected keyword argument" in str(cause):
                raise InputError(f"unknown setting: {cause}") from None
            cause = cause.__cause__
        if cause and cause is not error:
            raise cause from None
        raise


@contextmanager
def workflow_components() -> Iterator[Callable[[str], Any]]:
    """Builds the running config's components by id. On the command line, bad input ends the run with one line."""
    from_command_line = getattr(sys.modules["__main__"], "__package__", None) == "monai.bundle"
    if from_command_line:
        reuse_freed_memory()
    try:
        with plain_errors():
            yield running_workflow().parser.get_parsed_content
    except InputError as error:
        if from_command_line:
            raise SystemExit(f"error: {error}") from None
        raise
