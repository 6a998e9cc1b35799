"""Open a DICOM file in any encoding, and parse all but its pixels."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from threading import Lock
from typing import Any, BinaryIO

import pydicom
from pydicom import Dataset, filereader, uid
from pydicom.dataelem import RawDataElement

from ldct_ext.scans.compression import BARE, inflate

PREAMBLE, MAGIC = 128, b"DICM"
HEAD = 1024  # bytes, which hold the transfer syntax and the SOP class
FIRST_GROUPS = (b"\x02\x00", b"\x08\x00", b"\x00\x08")  # of a file with no preamble, in either byte order
STANDARD_UID = b"1.2.840.10008."
DEFLATED, PLAIN = uid.DeflatedExplicitVRLittleEndian.encode(), uid.ExplicitVRLittleEndian.encode()
PIXEL_DATA, UNDEFINED_LENGTH = 0x7FE00010, 0xFFFFFFFF


def is_dicom(head: bytes) -> bool:
    return head[PREAMBLE:].startswith(MAGIC) or (head.startswith(FIRST_GROUPS) and STANDARD_UID in head)


def is_stub(head: bytes) -> bool:
    """Whether this is what an interrupted copy leaves of a DICOM file: nothing, zeros, or its first few bytes."""
    return not any(head[:PREAMBLE]) or (head.startswith(FIRST_GROUPS) and len(head) < PREAMBLE)


@contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    """The file, or for a deflated one its contents on disk, since pydicom would unpack them all into memory."""
    with path.open("rb") as file:
        if DEFLATED not in file.read(HEAD):
            file.seek(0)
            yield file
            return
    status = path.stat()
    inflated, lock = _inflated(path.resolve(), status.st_mtime_ns, status.st_size, os.getpid())
    with lock:
        inflated.seek(0)
        yield inflated


@lru_cache(2)
def _inflated(path: Path, *_: int) -> tuple[Any, Lock]:
    """One for each version of the file, and each process: forked ones would share a position in it."""
    result = tempfile.TemporaryFile()  # noqa: SIM115
    with path.open("rb") as file:
        filereader.read_preamble(file, force=True)
        meta = filereader.read_dataset(file, False, True, stop_when=lambda tag, *_: tag.group != 2)
        end = file.tell()
        file.seek(0)
        result.write(file.read(end).replace(DEFLATED, PLAIN.ljust(len(DEFLATED), b"\0")))
        deflated = meta.get("TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian
        result.writelines(inflate(file, BARE) if deflated else file)
    return result, Lock()


def read_dataset(path: Path) -> Dataset:
    """Every attribute but the pixels. Where those are whole, `pixel_element` is the place of them, and else None."""
    with opened(path) as file:
        header = pydicom.dcmread(file, stop_before_pixels=True, force=True)
        header.buffer = header.filename = None  # type: ignore[assignment]
        implicit, little = _true_encoding(header)
        header.set_original_encoding(implicit, little)
        if not header.file_meta.get("TransferSyntaxUID"):
            explicit = uid.ExplicitVRLittleEndian if little else uid.ExplicitVRBigEndian
            header.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else explicit

        header.pixel_element = None
        with suppress(Exception):  # the pixels are cut short, or what follows them is no attribute
            pixels = next(filereader.data_element_generator(file, implicit, little, defer_size=0))
            end = file.tell()
            if pixels.tag == PIXEL_DATA and end <= file.seek(0, os.SEEK_END):
                header.pixel_element = pixels
                file.seek(end)
                header.update({element.tag: element for element in _private_trailer(file, implicit, little)})
    return header


def _true_encoding(header: Dataset) -> tuple[bool, bool]:
    """Whether VRs are implicit and numbers little endian, as pydicom found them. The transfer syntax may be wrong."""
    for element in header.values():
        if isinstance(element, RawDataElement) and element.tag.group:
            return element.is_implicit_VR, element.is_little_endian
    implicit, little = header.original_encoding
    return bool(implicit), bool(little)


def _private_trailer(file: BinaryIO, implicit: bool, little: bool) -> Iterator[Any]:
    for element in filereader.data_element_generator(file, implicit, little):
        cut_short = (
            isinstance(element, RawDataElement) and len(element.value or b"") < element.length < UNDEFINED_LENGTH
        )
        if element.tag <= PIXEL_DATA or not element.tag.is_private or cut_short:
            return
        yield element
