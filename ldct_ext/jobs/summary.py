"""What came of a batch of jobs."""

from dataclasses import dataclass, field
from pathlib import Path

from ldct_ext.errors import one_line
from ldct_ext.scans.dicom.series import grouped


@dataclass(frozen=True)
class Written:
    path: Path  # a series' folder, or a volume file
    source: Path
    stacks: list[int] = field(default_factory=list)  # the slices in each; empty if an earlier run had written them
    axial: bool = True
    noise_before: float | None = None  # HU; None if it cannot be measured, or if an earlier run had written the scan
    noise_after: float | None = None
    unchanged: bool = False  # it could not be improved, and holds the source's own pixels

    def __str__(self) -> str:
        if not self.stacks:
            return f"Already done: {self.path}{' (unchanged)' if self.unchanged else ''}"
        stacks = f" in {len(self.stacks)} stacks" if len(self.stacks) > 1 else ""
        noise = "noise not measurable"
        if self.noise_before is not None:
            noise = f"noise {self.noise_before:.1f} -> {self.noise_after:.1f} HU"
        unchanged = ", unchanged: it could not be improved" if self.unchanged else ""
        plane = "" if self.axial else " (not axial; the shipped weights were trained on axial slices)"
        return f"Wrote {self.path}: {sum(self.stacks)} slices{stacks}, {noise}{unchanged}{plane}"


@dataclass
class Summary:
    written: list[Written] = field(default_factory=list)
    skipped: dict[Path, str] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        lines = []
        for paths in grouped(self.skipped, lambda path: (path.parent, self.skipped[path])):
            where = paths[0] if len(paths) == 1 else f"{len(paths)} files in {paths[0].parent}"
            lines.append(f"Skipped {where}: {self.skipped[paths[0]]}")
        lines += map(str, self.written)
        new = [item for item in self.written if item.stacks]
        unchanged = sum(item.unchanged for item in new)
        lines.append(
            f"{len(new)} series written ({sum(sum(item.stacks) for item in new)} slices), "
            + (f"{unchanged} of them unchanged, " if unchanged else "")
            + f"{len(self.written) - len(new)} already done, {len(self.skipped)} files skipped, "
            + f"{len(self.failures)} failed"
        )
        return "\n".join(map(one_line, lines))
