"""What the node takes: which classes and transfer syntaxes, and which images go into the spool."""

import hashlib
import math
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path

from pydicom import Dataset, uid
from pydicom.pixels import get_decoder
from pynetdicom import ALL_TRANSFER_SYNTAXES, AllStoragePresentationContexts, build_context
from pynetdicom.presentation import PresentationContext
from pynetdicom.sop_class import Verification  # type: ignore[attr-defined]

from ldct_ext.scans.dicom import tags
from ldct_ext.scans.dicom.derived import LOSSY_METHODS
from ldct_ext.scans.dicom.discovery import IDENTITY
from ldct_ext.scans.dicom.screening import CT_CLASSES, reason_to_skip

# Other storage classes are taken and dropped, because many senders give up a whole study at its first refusal.
SOP_CLASSES = {Verification, *(context.abstract_syntax for context in AllStoragePresentationContexts)}
LAST_CHOICES = {*LOSSY_METHODS, uid.HTJ2K, uid.ExplicitVRBigEndian}


@cache
def decodable_syntaxes() -> list[uid.UID]:
    """Not JPEG Extended: in CT it has 12 bits, which no decoder of ours reads, and a refused sender can decompress."""
    syntaxes = []
    for syntax in uid.AllTransferSyntaxes:
        with suppress(NotImplementedError):
            if get_decoder(syntax).is_available and syntax != uid.JPEGExtended12Bit:
                syntaxes.append(syntax)
    return syntaxes


def supported_contexts(proposals: list[PresentationContext]) -> list[PresentationContext]:
    """Those of the caller's proposals that we take, in its own order, except that a lossless syntax comes first."""
    offered: dict[uid.UID, list[uid.UID]] = {}
    for proposal in proposals:
        if proposal.abstract_syntax and proposal.abstract_syntax in SOP_CLASSES:
            offered.setdefault(proposal.abstract_syntax, []).extend(proposal.transfer_syntax)
    contexts = []
    for sop_class, syntaxes in offered.items():
        known = decodable_syntaxes() if sop_class in CT_CLASSES else ALL_TRANSFER_SYNTAXES
        usable = sorted((syntax for syntax in syntaxes if syntax in known), key=LAST_CHOICES.__contains__)
        contexts.append(build_context(sop_class, [*usable, uid.ImplicitVRLittleEndian]))
    return contexts


def inflates_past(deflated: bytes, limit: float) -> bool:
    """Without holding the result, or writing it to disk."""
    inflater, size, step = zlib.decompressobj(-zlib.MAX_WBITS), 0, 1 << 14
    for start in range(0, len(deflated), step):
        size += len(inflater.decompress(deflated[start : start + step]))
        if size > limit:
            return True
    return False


def reason_to_drop(header: Dataset, path: Path) -> str | None:
    if tags.text(header, "DerivationDescription").startswith("ldct denoise"):
        return "already the result of ldct denoise"
    return reason_to_skip(header, path)


def series_name(header: Dataset) -> str:
    """The second part keeps apart series whose UIDs collide, as they do after careless anonymisation."""
    return f"{_digest(header, 'SeriesInstanceUID')[:12]}-{_digest(header, *IDENTITY)[:8]}"


def image_name(header: Dataset) -> str:
    """With the position, so that a slice never replaces another that wrongly has its UID."""
    return _digest(header, "SOPInstanceUID", "ImagePositionPatient")[:32]


def pixel_bytes(header: Dataset) -> int:
    """Uncompressed, as the result will be."""
    factors = (tags.number(header, keyword) for keyword in ("Rows", "Columns", "NumberOfFrames", "BitsAllocated"))
    return math.prod(max(int(factor), 1) for factor in factors) // 8


def _digest(header: Dataset, *keywords: str) -> str:
    return hashlib.sha256("\\".join(tags.text(header, keyword) for keyword in keywords).encode()).hexdigest()
