"""The parts of a report, which a page shows in full and the console in brief."""

import io
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from ldct_ext.reports.pages import embedded

CONSOLE_WIDTH = 110
Lines = Mapping[str, Sequence[np.ndarray]]  # by label: frequencies, and the values there


@dataclass(frozen=True)
class Table:
    """Each row maps the columns' titles to its cells. The first `labels` columns are words, and the rest figures."""

    title: str
    rows: list[dict[str, str]]
    note: str = ""
    labels: int = 1
    printed: bool = True

    def __str__(self) -> str:
        lines = [list(self.rows[0]), *(list(row.values()) for row in self.rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        lines.insert(1, ["-" * width for width in widths])
        return "\n".join([self.title, *("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)])


@dataclass(frozen=True)
class Pictures:
    title: str
    images: Mapping[str, Image.Image]  # by caption

    def sources(self) -> dict[str, str]:
        return {caption: embedded(image) for caption, image in self.images.items()}


@dataclass(frozen=True)
class Chart:
    """Curves against spatial frequency. A panel's first is grey, and its last is blue."""

    title: str
    unit: str
    panels: Mapping[str, Lines]

    def source(self) -> str:
        columns = min(len(self.panels), 3 if len(self.panels) % 3 == 0 else 4)
        rows = -(-len(self.panels) // columns)
        figure = Figure((0.9 + 2.9 * columns, 0.3 + 2.2 * rows))
        width, height = figure.get_size_inches()
        figure.subplots_adjust(0.8 / width, 0.55 / height, 1 - 0.1 / width, 1 - 0.3 / height, 0.22, 0.4)
        for place, (title, lines) in enumerate(self.panels.items(), 1):
            axes = figure.add_subplot(rows, columns, place)
            for (label, line), style in zip(lines.items(), ["k--", "0.55", "C0"][-len(lines) :], strict=True):
                axes.plot(*line, style, label=label)
            axes.set_ylim(0, None)
            axes.set_title(title, fontsize=10)
        figure.axes[0].legend(fontsize=8, frameon=False)
        figure.supxlabel("cycles/mm", fontsize=10)
        figure.supylabel(self.unit, x=0.1 / width, fontsize=10)
        buffer = io.BytesIO()
        figure.savefig(buffer, dpi=100)
        return embedded(Image.open(buffer))


@dataclass(frozen=True)
class Check:
    """One test against its tolerance."""

    test: str
    tolerance: str
    result: str
    passed: bool

    @property
    def verdict(self) -> str:
        return "pass" if self.passed else "FAIL"


@dataclass(frozen=True)
class Section:
    title: str
    facts: Mapping[str, str]
    conclusions: list[str]
    checks: list[Check]
    parts: list[Table | Pictures | Chart] = field(default_factory=list)

    @property
    def verdict(self) -> str:
        failed = [f"{check.test}: {check.result}" for check in self.checks if not check.passed]
        if not failed:
            return f"The denoiser passes all {len(self.checks)} tests."
        return f"The denoiser FAILS {len(failed)} of {len(self.checks)} tests. {'. '.join(failed)}."

    @property
    def check_table(self) -> Table:
        rows = [
            {"Test": each.test, "Verdict": each.verdict, "Tolerance": each.tolerance, "Worst result": each.result}
            for each in self.checks
        ]
        return Table("Tests of the denoiser, against its own input", rows, labels=4)

    def __str__(self) -> str:
        facts = "; ".join(f"{name}: {fact}" for name, fact in self.facts.items())
        paragraphs = [textwrap.fill(text, CONSOLE_WIDTH) for text in (facts, *self.conclusions, self.verdict)]
        tables = [part for part in self.parts if isinstance(part, Table) and part.printed]
        return "\n\n".join(map(str, [f"# {self.title}", *paragraphs, self.check_table, *tables]))
