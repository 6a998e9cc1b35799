"""Self-contained HTML pages."""

import base64
import io
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
from jinja2 import Environment, PackageLoader
from PIL import Image

from ldct_ext import __version__
from ldct_ext.errors import InputError
from ldct_ext.reports.pictures import windowed
from ldct_ext.scans.staging import staged

DIFFERENCE = (-100.0, 100.0)
Strip = tuple[str, dict[str, str]]


def check_destination(folder: Path, names: Iterable[str], overwrite: bool) -> None:
    if folder.is_file():
        raise InputError(f"{folder}: the output must be a folder")
    for name in names:
        if (folder / name).exists() and not overwrite:
            raise InputError(f"{folder / name}: exists; choose another folder, or ask to overwrite it")


def embedded(picture: Image.Image) -> str:
    buffer = io.BytesIO()
    picture.save(buffer, "PNG")
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def strip(title: str, images: Mapping[str, np.ndarray], window: tuple[float, float]) -> Strip:
    return f"{title}, [{window[0]:g}, {window[1]:g}] HU", {n: embedded(windowed(i, window)) for n, i in images.items()}


def write_page(target: Path, template: str = "", /, **content: object) -> None:
    """Fill in a template, by default that of the target's name. Everything in `content` is escaped."""
    templates = Environment(loader=PackageLoader("ldct_ext.reports"), autoescape=True)
    page = templates.get_template(template or target.name).render(content, version=__version__)
    with staged(target) as path:
        path.write_text(page, encoding="utf-8", errors="replace")
