"""What NRRD and MetaImage headers say that ITK does not pass on: their units, and where their data is."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from ldct_ext.scans.compression import inflate
from ldct_ext.scans.volumes import NRRD, format_of


@dataclass(frozen=True)
class TextHeader:
    path: Path
    fields: dict[str, str]  # by name, in lower case and without spaces
    length: int  # in bytes
    data_files: list[Path]  # none if the data follows the header

    @property
    def is_compressed(self) -> bool:
        return self.fields.get("encoding") in ("gz", "gzip") or self.fields.get("compresseddata", "")[:1] in set("Tt1")

    def verify_checksums(self) -> None:
        """ITK gives the voxels of a stream that fails its checksum, and reports a write that was cut short as done."""
        if not self.is_compressed:
            return
        for path in self.data_files or [self.path]:
            with path.open("rb") as file:
                file.seek(max(int(self.fields.get("headersize", 0)), 0) or (0 if self.data_files else self.length))
                for _ in range(int(self.fields.get("lineskip", 0))):
                    file.readline()
                for _ in inflate(file):
                    pass


def read_text_header(path: Path) -> TextHeader:
    separator, data_field = (": ", "datafile") if format_of(path) == NRRD else ("=", "elementdatafile")
    fields, names = {}, []
    with path.open("rb") as file:
        for line in _lines(file):
            if not line and separator == ": ":
                break
            name, _, value = line.partition(separator)
            name = name.replace(" ", "").lower()
            fields[name] = value.strip()
            if name == data_field:
                names = _data_file_names(fields[name], file)
                if name == "elementdatafile":  # which ends a MetaImage header
                    break
        return TextHeader(path, fields, file.tell(), [path.parent / name for name in names])


def _lines(file: IO[bytes]) -> Iterator[str]:
    return (line.decode(errors="surrogateescape").strip() for line in iter(file.readline, b""))


def _data_file_names(value: str, rest: IO[bytes]) -> list[str]:
    """Both formats take one name, a list on the lines that follow, or a pattern with a first, a last and a step."""
    first, *others = value.split()
    if value.upper() == "LOCAL":
        return []
    if first == "LIST":
        return [name for name in _lines(rest) if name]
    if "%" in first and len(others) >= 3:
        start, stop, step = map(int, others[:3])
        return [first % number for number in range(start, stop + (1 if step > 0 else -1), step)]
    return [value]
