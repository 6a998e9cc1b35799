"""Start faster. Only our own programs do this; a library call must leave its host as it is."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

UNUSED = ("mlflow", "pandas", "skimage", "tensorboard", "transformers", "huggingface_hub")


@contextmanager
def unused_packages_hidden() -> Iterator[None]:
    """MONAI imports every optional package that it finds, which takes seconds. Hide those that no subcommand needs."""
    hidden = [name for name in UNUSED if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]
