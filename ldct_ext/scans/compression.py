"""Unpack deflated data of any size in little memory."""

import zlib
from collections.abc import Iterator
from typing import IO

CHUNK = 2**20
BARE, ZLIB_OR_GZIP = -zlib.MAX_WBITS, 32 + zlib.MAX_WBITS
GZIP_MAGIC = b"\x1f\x8b"


def inflate(file: IO[bytes], wrapper: int = ZLIB_OR_GZIP) -> Iterator[bytes]:
    """The data from the file's position on. Raises at the end if it is cut short or fails its checksum."""
    packed = file.read(CHUNK)
    while True:
        stream = zlib.decompressobj(wrapper)
        while not stream.eof:
            chunk = stream.decompress(packed, CHUNK)
            if not (packed or chunk or stream.eof):
                raise EOFError("its compressed data ends too soon")
            yield chunk
            packed = b"" if stream.eof else stream.unconsumed_tail or file.read(CHUNK)
        packed = stream.unused_data + file.read(CHUNK)
        if not packed.startswith(GZIP_MAGIC):  # a gzip file may hold several streams
            return
