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
FACTS = ("name", "description", "reach", "strength")
SHIPPED_RECORDINGS = Path(__file__).with_name("recorded")  # of the shipped bundles, on their default settings
RECORDED_CODE = ("denoiser", "diffusion", "guard", "networks", "scans/values", "transforms")


def quickest_denoiser(bundle: str | Path = NAMES[0], **settings: Any) -> "Denoiser | RecordedDenoiser":
    """Something that streams what `load_denoiser(bundle, **settings)` does."""
    root, given = find_bundle(bundle), {key: value for key, value in settings.items() if value is not None}
    device, batch_size = given.pop("device", None), given.pop("batch_size", None)
    on_cpu = device == "cpu" or (device is None and not _sees_a_gpu())
    if not on_cpu or (batch_size is not None and batch_size < 1) or not _may_be_recorded(root, given):
        return load_denoiser(root, **settings)

    name, cache = file_name(root, given), user_cache_path("ldct")
    for folder in (SHIPPED_RECORDINGS, cache):
        with suppress(OSError, zipfile.BadZipFile, KeyError), zipfile.ZipFile(folder / name) as file:
            facts = json.loads(file.read("facts"))
            return RecordedDenoiser(file.read("prepare"), file.read("restore"), batch_size=batch_size, **facts)

    from ldct_ext.denoiser.tracing import recorded

    denoiser = load_denoiser(root, device="cpu", batch_size=batch_size, **given)
    recording = recorded(denoiser)
    if recording is None:
        return denoiser
    with suppress(OSError):  # without a cache, the next start is slow too
        save(recording, cache / name)
        for old in sorted(cache.glob("*.zip"), key=lambda each: each.stat().st_mtime)[:-MOST_RECORDINGS]:
            old.unlink()
    return recording


def _sees_a_gpu() -> bool:
    for library in ("libcuda.so.1", "nvcuda.dll"):
        with suppress(OSError):
            return ctypes.CDLL(library).cuInit(0) == 0  # a cluster's CPU nodes often have the driver too
    return Path("/dev/kfd").exists()  # AMD's


def _may_be_recorded(root: Path, settings: dict[str, Any]) -> bool:
    """Only a bundle whose parts are all in RECORDED_CODE, since a change in other code would go unnoticed."""
    config = read_json(root / "configs" / "inference.json")
    text = json.dumps({key: value for key, value in config.items() if key not in ("dataset", "evaluator", "inference")})
    known = ("Compose/", *(f"ldct_ext/{part}/" for part in RECORDED_CODE))
    own_parts = all(f"{name.replace('.', '/')}/".startswith(known) for name in re.findall(r'"_target_": "(.*?)"', text))
    self_contained = '"%' not in text and len(config.get("imports", [])) <= 1 and config.get("device") is None
    return own_parts and self_contained and "MeanGuard" in text and settings.keys() <= {"strength", "raw"}


def file_name(root: Path, settings: dict[str, Any]) -> str:
    """A recording is named by the hash of all that it depends on."""
    sources = {path.relative_to(PACKAGE).as_posix(): path for path in PACKAGE.rglob("*.py")}
    code = [sources[name] for name in sorted(sources) if name.startswith(RECORDED_CODE)]
    digest = hashlib.sha256(repr(sorted(settings.items())).encode())
    for path in filter(Path.is_file, [root / "configs" / "inference.json", root / "models" / "model.pt", *code]):
        digest.update(path.read_bytes())
    return f"{digest.hexdigest()[:32]}.zip"


def save(recording: RecordedDenoiser, path: Path) -> None:
    facts = json.dumps({name: getattr(recording, name) for name in FACTS}).encode()
    with staged(path) as partial, zipfile.ZipFile(partial, "w") as file:
        for name, content in {"facts": facts, "prepare": recording.prepare, "restore": recording.restore}.items():
            file.writestr(zipfile.ZipInfo(name), content)  # undated, so that the same graphs give the same file
