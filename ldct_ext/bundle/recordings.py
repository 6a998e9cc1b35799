"""Choose the quickest way to run a bundle on files: on a CPU, a recording of its module that is kept between runs."""

import ctypes
import hashlib
import json
import re
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from platformdirs import user_cache_path

from ldct_ext.bundle.files import NAMES, PACKAGE, find_bundle, read_json
from ldct_ext.bundle.loading import load_denoiser
from ldct_ext.denoiser.runtime import RecordedDenoiser
from ldct_ext.scans.staging import staged

if TYPE_CHECKING:
    from ldct_ext.denoiser.module import Denoiser

MOST_RECORDINGS = 16
FACTS = ("name", "description", "reach")


def quickest_denoiser(bundle: str | Path = NAMES[0], **settings: Any) -> "Denoiser | RecordedDenoiser":
    """Something that streams what `load_denoiser(bundle, **settings)` does."""
    root, given = find_bundle(bundle), {key: value for key, value in settings.items() if value is not None}
    device, batch_size = given.pop("device", None), given.pop("batch_size", None)
    on_cpu = device == "cpu" or (device is None and not _has_gpu_driver())
    if not on_cpu or (batch_size is not None and batch_size < 1) or not _may_be_recorded(root, given):
        return load_denoiser(root, **settings)

    path = user_cache_path("ldct") / f"{_fingerprint(root, given)}.zip"
    with suppress(OSError, zipfile.BadZipFile, KeyError), zipfile.ZipFile(path) as file:
        facts = json.loads(file.read("facts"))
        return RecordedDenoiser(file.read("prepare"), file.read("restore"), batch_size=batch_size, **facts)

    from ldct_ext.denoiser.tracing import recorded

    denoiser = load_denoiser(root, device="cpu", batch_size=batch_size, **given)
    recording = recorded(denoiser)
    if recording is None:
        return denoiser
    with suppress(OSError):  # without a cache, the next start is slow too
        _keep(recording, path)
    return recording


def _has_gpu_driver() -> bool:
    for library in ("libcuda.so.1", "nvcuda.dll", "libamdhip64.so"):
        with suppress(OSError):
            return bool(ctypes.CDLL(library))
    return Path("/dev/kfd").exists()


def _may_be_recorded(root: Path, settings: dict[str, Any]) -> bool:
    """Only a bundle of our own parts, since a change in anyone else's code would not show in its fingerprint."""
    config = read_json(root / "configs" / "inference.json")
    text = json.dumps({key: value for key, value in config.items() if key != "inference"})
    own_parts = all(re.match(r"ldct_ext\.|Compose$", name) for name in re.findall(r'"_target_": "(.*?)"', text))
    self_contained = '"%' not in text and len(config.get("imports", [])) <= 1 and config.get("device") is None
    return own_parts and self_contained and "MeanGuard" in text and settings.keys() <= {"strength", "raw"}


def _fingerprint(root: Path, settings: dict[str, Any]) -> str:
    files = [root / "configs" / "inference.json", root / "models" / "model.pt", *sorted(PACKAGE.rglob("*.py"))]
    digest = hashlib.sha256(repr(sorted(settings.items())).encode())
    for path in filter(Path.is_file, files):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:32]


def _keep(recording: RecordedDenoiser, path: Path) -> None:
    with staged(path) as partial, zipfile.ZipFile(partial, "w") as file:
        file.writestr("facts", json.dumps({name: getattr(recording, name) for name in FACTS}))
        file.writestr("prepare", recording.prepare)
        file.writestr("restore", recording.restore)
    for old in sorted(path.parent.glob("*.zip"), key=lambda each: each.stat().st_mtime)[:-MOST_RECORDINGS]:
        old.unlink()
