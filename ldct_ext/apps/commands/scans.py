"""`ldct denoise` and `ldct simulate`."""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ldct_ext.apps.commands.node import add_send_options, archive_from
from ldct_ext.apps.commands.options import Add, add_model_options, command
from ldct_ext.errors import InputError, error_lines

if TYPE_CHECKING:
    from ldct_ext.jobs.summary import Summary, Written


def _run(work: Callable[..., "Summary"], **options: Any) -> "Summary | None":
    """Do the work and print its summary. Under torchrun, only the first process gets one."""
    from ldct_ext.api import BatchError
    from ldct_ext.jobs.runner import torchrun_rank

    started = time.perf_counter()
    try:
        summary = work(progress=True, shared=True, **options)
    except BatchError as error:
        summary = error.summary
    if torchrun_rank()[0] > 0:
        return None
    print(f"{summary}, in {time.perf_counter() - started:.1f} s", flush=True)
    return summary


def _exit_on(failures: list[str]) -> None:
    if failures:
        sys.exit(error_lines(*failures))


def denoise(preview: Path | bool, **options: Any) -> None:
    from ldct_ext import api

    archive = archive_from(options)
    if isinstance(preview, Path) and preview.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{preview}: the preview must be a file whose name ends in .html")
    summary = _run(api.denoise, **options)
    if summary is None:
        return
    failures = list(summary.failures)
    if preview and summary.written:
        try:
            print(_preview(summary.written, preview, options["source"], options["overwrite"]), flush=True)
        except (InputError, OSError) as error:
            failures.append(str(error))
    if archive:
        report, unsent = archive.send_written(summary.written)
        print(report)
        failures += unsent
    _exit_on(failures)


def _preview(written: list["Written"], page: Path | bool, source: Path, overwrite: bool) -> str:
    """Of the longest scan. A page that is named after its scan is renewed with it."""
    from ldct_ext.apps.compare import compare

    longest = max(written, key=lambda item: sum(item.stacks))
    if not isinstance(page, Path):
        page, overwrite = longest.path.with_name(f"{longest.path.name}.html"), True
    return compare(source if source.is_file() else longest.source, longest.path, page, overwrite)


def simulate(**options: Any) -> None:
    from ldct_ext import api

    if summary := _run(api.simulate, **options):
        _exit_on(summary.failures)


def register(commands: Any) -> None:
    def scan_command(run: Callable[..., None], summary: str) -> Add:
        add = command(commands, run, summary)
        add(
            "source", metavar="INPUT", type=Path, help="a DICOM file, a folder tree, or a NIfTI, NRRD or MetaImage file"
        )
        add("target", metavar="OUTPUT", type=Path, help="a folder, or for a volume a file of the same format")
        add("--overwrite", action="store_true", help="replace earlier output")
        return add

    add = scan_command(denoise, "denoise CT scans")
    add(
        "--preview",
        nargs="?",
        type=Path,
        const=True,
        default=False,
        metavar="PAGE.html",
        help="also write the page of ldct compare (default: beside the result)",
    )
    add_model_options(add)
    add_send_options(add)

    add = scan_command(simulate, "lower the dose of CT scans")
    add("--dose", type=float, required=True, metavar="D", help="the share of the scan's own dose, such as 0.25")
    add("--seed", type=int, default=0)
