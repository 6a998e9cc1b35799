"""Start faster. Only our own programs do this; a library call must leave its host as it is."""

import sys

UNUSED_BY_MONAI_HERE = ("mlflow", "pandas", "matplotlib", "skimage", "itk", "transformers", "huggingface_hub")


def import_monai_quickly() -> None:
    """MONAI imports every optional package that it finds, which takes seconds. Hide those that no subcommand needs."""
    hidden = [name for name in UNUSED_BY_MONAI_HERE if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        import monai  # noqa: F401
    finally:
        for name in hidden:
            del sys.modules[name]
