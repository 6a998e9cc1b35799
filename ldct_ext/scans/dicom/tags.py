"""Read attributes as real files hold them. One that cannot be understood counts as absent, and is left as it is."""

from math import isfinite
from typing import Any

from pydicom import Dataset, uid
from pydicom.datadict import dictionary_VR, tag_for_keyword
from pydicom.dataelem import RawDataElement
from pydicom.multival import MultiValue
from pydicom.sequence import Sequence
from pydicom.valuerep import STR_VR


def value(dataset: Dataset, keyword: str) -> Any:
    try:
        return dataset.get(keyword) if keyword in dataset else None
    except Exception:  # pydicom converts a value when it is first asked for, and a bad one can fail in any way
        return None


def items(dataset: Dataset, keyword: str) -> Sequence | tuple[()]:
    sequence = value(dataset, keyword)
    return sequence if isinstance(sequence, Sequence) else ()


def text(dataset: Dataset, keyword: str) -> str:
    """The value as written, with backslashes between its parts. For codes and numbers: no character set applies."""
    element = dataset.get_item(tag_for_keyword(keyword) or 0, keep_deferred=True)
    if element is None:
        return ""
    if isinstance(element, RawDataElement):
        vr = dictionary_VR(element.tag) if element.VR in (None, "UN") else element.VR
        if vr in STR_VR:
            return (element.value or b"").decode("latin-1").strip("\0 ")
    found = value(dataset, keyword)
    parts = found if isinstance(found, MultiValue | list) else [found]
    return "\\".join(str(part) for part in parts if part is not None)


def terms(dataset: Dataset, keyword: str) -> list[str]:
    written = text(dataset, keyword)
    return [term.strip() for term in written.split("\\")] if written else []


def numbers(dataset: Dataset, keyword: str) -> tuple[float, ...]:
    """Also those stored as text, or with a decimal comma. Empty unless all are finite."""
    try:
        found = tuple(float(term.replace(",", ".")) for term in terms(dataset, keyword))
    except ValueError:
        return ()
    return found if all(map(isfinite, found)) else ()


def number(dataset: Dataset, keyword: str) -> float:
    """0 if there is none."""
    return (*numbers(dataset, keyword), 0.0)[0]


def functional_group(header: Dataset, index: int | None, group: str) -> list[Dataset]:
    """The items that describe a frame: its own, then those that all frames share."""
    if index is None:
        return []
    own = items(header, "PerFrameFunctionalGroupsSequence")[index : index + 1]
    return [
        item for groups in (*own, *items(header, "SharedFunctionalGroupsSequence")) for item in items(groups, group)
    ]


def holder(header: Dataset, index: int | None, group: str, keyword: str) -> Dataset:
    """Where a frame's attribute is: in a functional group, or else at the top level."""
    return next((item for item in functional_group(header, index, group) if keyword in item), header)


def lookup(header: Dataset, index: int | None, group: str, keyword: str) -> Any:
    return value(holder(header, index, group, keyword), keyword)


def class_of(header: Dataset) -> uid.UID:
    return uid.UID(text(header, "SOPClassUID") or text(header.file_meta, "MediaStorageSOPClassUID"))


def instance_uid(header: Dataset) -> str:
    return text(header, "SOPInstanceUID") or text(header.file_meta, "MediaStorageSOPInstanceUID")
