"""Change how a header is encoded, or add to its text, and lose none of its bytes."""

import numpy as np
from pydicom import Dataset, uid
from pydicom.charset import convert_encodings, decode_bytes, encode_string
from pydicom.dataelem import RawDataElement
from pydicom.dataset import FileMetaDataset
from pydicom.tag import Tag
from pydicom.valuerep import TEXT_VR_DELIMS

from ldct_ext.scans.dicom import tags

WORD_BYTES = dict.fromkeys(("US", "SS", "AT", "OW"), 2) | dict.fromkeys(("UL", "SL", "FL", "OF", "OL"), 4)
WORD_BYTES |= dict.fromkeys(("FD", "SV", "UV", "OD", "OV"), 8)
LONG_STRING = 64  # characters


def make_plain(header: Dataset) -> None:
    """Make it ready for uncompressed little-endian pixels. Implicit VRs stay so, so that no private one is guessed."""
    implicit, little = header.original_encoding
    for tag, element in list(header.items()):
        if tag.group <= 2:  # a network command, or stray file meta information
            del header[tag]
        elif element.VR is None and not implicit:  # some writers change encoding part-way
            header[tag] = header[tag]
    if not little:
        _swap_bytes(header)
    header.preamble = None  # a source's may be a TIFF header that points at the old pixels
    header.file_meta = FileMetaDataset()
    header.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else uid.ExplicitVRLittleEndian


def _swap_bytes(dataset: Dataset) -> None:
    for tag, element in list(dataset.items()):
        if element.VR == "SQ":
            for item in dataset[tag].value:
                _swap_bytes(item)
        elif isinstance(element, RawDataElement):
            data, word = element.value or b"", WORD_BYTES.get(element.VR or "", 1)
            if len(data) % word == 0:
                data = np.frombuffer(data, f"u{word}").byteswap().tobytes()
            dataset.update({tag: element._replace(value=data, is_little_endian=True)})
    dataset.set_original_encoding(False, True)


def append_to_text(header: Dataset, keyword: str, suffix: str) -> None:
    """Add ASCII to a long string, in bytes: pydicom cannot encode every mixture, such as katakana with Latin."""
    encodings = convert_encodings(tags.terms(header, "SpecificCharacterSet") or None)
    written = tags.text(header, keyword).encode("latin-1")
    whole = decode_bytes(written, encodings, TEXT_VR_DELIMS)
    start = whole[: LONG_STRING - len(suffix)]
    if start != whole:
        one_byte_each = len(whole) == len(written)
        written = written[: len(start)] if one_byte_each else encode_string(start, encodings)
    data = (written + suffix.encode()).strip(b" ")
    data += b" " * (len(data) % 2)
    header[keyword] = RawDataElement(Tag(keyword), "LO", len(data), data, 0, False, True)
