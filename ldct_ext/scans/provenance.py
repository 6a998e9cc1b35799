"""What an output says about how, and from what, it was made."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from ldct_ext.scans.compression import CHUNK

PROGRAM = "ldct "  # starts every command


@dataclass(frozen=True)
class Derivation:
    """What was done to a scan."""

    command: str  # starts the description, and marks scans that have had it done already
    details: str
    label: str  # for the series' description
    code: tuple[str, str]  # from PS3.16 CID 7203
    dose: float | None = None  # of a simulation, as a share of the source's
    unchanged: bool = False  # the pixels are the source's own

    def describe(self, source: str) -> str:
        """`source` is the `fingerprint` of the file that the output was made from."""
        return f"{self.command}{' [unchanged]' if self.unchanged else ''} {self.details} source={source}"


def fingerprint(*paths: Path) -> str:
    """Stands for every byte of the files. UIDs cannot: anonymisers reuse them, and keep them when they edit a file."""
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            while chunk := file.read(CHUNK):
                digest.update(chunk)
    return digest.hexdigest()[:16]
