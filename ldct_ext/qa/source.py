"""Choose the series that a report is about, and describe it without naming the patient."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import numpy as np
from pydicom.multival import MultiValue

from ldct_ext.errors import one_line
from ldct_ext.scans.catalogue import Scan, find_scans
from ldct_ext.scans.dicom.files import read_dataset
from ldct_ext.scans.dicom.tags import lookup
from ldct_ext.scans.stack import Stack
from ldct_ext.scans.values import check_hounsfield

NOT_STATED = "not in the header"
CONTEXT_SLICES = 3  # the most that a denoiser reads on each side of a slice


@dataclass(frozen=True)
class Source:
    """One stack of a scan, and how many stacks lay under the path that the user gave."""

    scan: Scan
    stack: Stack
    among: int

    def tag(self, keyword: str, group: str = "") -> str:
        """From the middle slice's header. `group` is where enhanced CT keeps it."""
        if not self.scan.series:
            return ""
        frames = next(frames for stack, frames in self.scan.series.stacks if stack is self.stack)
        frame = frames[len(frames) // 2]
        value = lookup(read_dataset(frame.path), frame.index if group else None, group, keyword)
        values = value if isinstance(value, MultiValue) else [value]
        return one_line(" ".join(f"{each:.4g}" if isinstance(each, float) else str(each) for each in values if each))

    def facts(self) -> dict[str, str]:
        """Paths, descriptions and dates are left out, since they can identify a patient."""
        stack = self.stack
        exposure = {
            "CTDIvol {} mGy": self.tag("CTDIvol", "CTExposureSequence"),
            "{} kV": self.tag("KVP", "CTXRayDetailsSequence"),
            "{} mA": self.tag("XRayTubeCurrent") or self.tag("XRayTubeCurrentInmA", "CTExposureSequence"),
            "{} mAs": self.tag("Exposure") or self.tag("ExposureInmAs", "CTExposureSequence"),
        }
        series = str(self.scan.series.number) if self.scan.series else "a volume file"
        if self.among > 1:
            series += f" (the longest suitable stack of {self.among})"
        step = f", {np.median(np.diff(stack.positions)):.3g} mm apart" if len(stack) > 1 else ""
        facts = {
            "Scanner": f"{self.tag('Manufacturer')} {self.tag('ManufacturerModelName')}".strip(),
            "Kernel": self.tag("ConvolutionKernel", "CTReconstructionSequence"),
            "Thickness": f"{stack.thickness:.3g} mm" if stack.thickness else "",
            "Dose, by the header": ", ".join(text.format(value) for text, value in exposure.items() if value),
            "Series": series,
            "Slices": f"{len(stack)} of {stack.shape[0]} by {stack.shape[1]} pixels of {pixel_mm(stack):.2f} mm{step}",
        }
        return {name: fact or NOT_STATED for name, fact in facts.items()}


def sources(path: Path) -> list[Source]:
    """Every stack under `path`: the axial ones first, and the longest of those first."""
    stacks = [(scan, stack) for scan in find_scans(path) for stack in scan.stacks]
    stacks.sort(key=lambda pair: (not pair[1].is_axial, -len(pair[1])))
    return [Source(scan, stack, len(stacks)) for scan, stack in stacks]


def longest_source(path: Path) -> Source:
    source = sources(path)[0]
    check_hounsfield(source.stack.read(len(source.stack) // 2), path)
    return source


def pixel_mm(stack: Stack) -> float:
    return float(np.mean(stack.spacing))


def spread_evenly(count: int, most: int) -> list[int]:
    """At most `most` of the indices below `count`."""
    taken = min(count, most)
    return [int((n + 0.5) * count / taken) for n in range(taken)]


def excerpt(stack: Stack, indices: Iterable[int]) -> Stack:
    """Some slices of a stack. Only those that touched in it touch here."""
    chosen = list(indices)
    return replace(
        stack,
        read=lambda n: stack.read(chosen[n]),
        origins=stack.origins[chosen],
        joined=[b == a + 1 and stack.joined[a] for a, b in pairwise(chosen)],
    )


def holding(stack: Stack, hu: np.ndarray) -> Stack:
    """A stack at the same positions, with other pixels."""
    return replace(stack, read=lambda n: hu[n], shape=hu.shape[1:])
