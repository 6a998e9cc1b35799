"""Tell whose each scan is, from its PatientID and the names on its path.

Taking two people for one costs little, while taking one for two puts a person on both sides of a split. So every rule
leans towards merging, and a path that can be read either way is marked as ambiguous.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from ldct_ext.scans.catalogue import Scan

PLACEHOLDER_ID = re.compile(r"anon\D*|unknown|none|null|n/?a|removed|redacted|patient|[\W_0x]*", re.I)
PATIENT_CODE = re.compile(
    r"(?<![a-z0-9])(?:[CLN]\d{3}|(?:patient|pat|pt|p|case|subject|sub)[-_ ]?\d+)(?![a-z0-9])", re.I
)
# Words for how a scan was made or filed, which say nothing of whose it is.
NOT_A_PERSON = re.compile(
    r"""(?<![a-z0-9])(?:
        \d+(?:[._p]\d+)?[-_ ]?mm(?:[-_ ]?[a-z]{1,2}\d\d[a-z]?)? | \d+[-_ ]?(?:kvp?|mas) | [a-z]{1,2}\d\d[fs]
        | thin | thick | soft | smooth | sharp | standard | bone | kernel | recon | fbp | axial
        | abdomen | chest | head | liver | lung | arterial | venous | portal | delayed | native | (?:non)?contrast
        | baseline | follow[-_ ]?up | siemens | philips | toshiba | canon | ge
        | (?:images|labels)(?:tr|ts)? | train(?:ing)? | val(?:idation)? | test(?:ing)? | data(?:set)? | dicom | nifti
        | (?:ct|image|scan|volume|serie)s?$ | (?:site|cent(?:er|re)|hospital|cohort|fold)[-_ ]?[a-z0-9]{1,2}
    )(?![a-z0-9]) | (?<=\d)_000\d$  # nnU-Net's channel number
    """,
    re.I | re.X,
)
# It may count a patient's scans, or the patients.
NUMBERED_SCAN = re.compile(r"(?:scan|series|study|visit|phase|se|st|s|ct|img|image|volume)[-_ ]?\d+", re.I)


@dataclass(frozen=True)
class Folder:
    """The name on a scan's path that stands for its patient."""

    name: str
    key: str  # the same for every spelling, such as L067_1mm and L067_3mm
    ambiguous: bool = False


def patient_ids(scans: Sequence[Scan]) -> list[str]:
    """Each scan's PatientID, or "" where it has none or an anonymiser's placeholder."""
    ids = [scan.series.patient_id if scan.series else "" for scan in scans]
    if len(set(ids) - {""}) == 1 and max(ids).lower().startswith("anon"):
        return [""] * len(ids)
    return ["" if PLACEHOLDER_ID.fullmatch(each) else each for each in ids]


def ids_tell_apart(scans: Sequence[Scan], ids: Sequence[str]) -> bool:
    """One ID on every scan may be an anonymiser's, unless the folders repeat it."""
    return len(set(ids) - {""}) > 1 or all(each in scan.path.parts for scan, each in zip(scans, ids, strict=True))


def code_in(text: str) -> str:
    """The first patient's code, such as L067 or case_12, in a name or a path, if there is one."""
    code = PATIENT_CODE.search(text)
    return code[0] if code else ""


def person_key(name: str, kernel: str = "") -> str:
    """What is left of a file's or folder's name that could be a person's."""
    if len(name) > 2 and kernel.lower().startswith(name.lower()):
        return ""
    if code := PATIENT_CODE.search(name):
        return name[: code.end()] if not person_key(name[code.end() :].strip("-_. ")) else name
    return NOT_A_PERSON.sub("", name).strip("-_. ")


def patient_folders(scans: Sequence[Scan], paths: Sequence[Sequence[str]]) -> list[Folder | None]:
    """For each scan, the outermost of the names in `paths` that is most like a patient's, if any could be."""
    candidates = []
    for scan, names in zip(scans, paths, strict=True):
        kernel = scan.series.kernel if scan.series else ""
        candidates.append({key: name for name in names if (key := person_key(name, kernel))})
    on_every_path = set.intersection(*map(set, candidates))

    def likeness(key: str, scan: Scan) -> int:
        if PATIENT_CODE.search(key):
            return 4
        if key in on_every_path:
            return 1
        if NUMBERED_SCAN.fullmatch(key):
            return 0 if scan.series else 2  # a folder holds one patient's series, but many patients' volumes
        return 3

    chosen = []
    passed_over: dict[str, set[str]] = defaultdict(set)
    for scan, names_by_key in zip(scans, candidates, strict=True):
        ranks = {key: likeness(key, scan) for key in names_by_key}
        best = [key for key, rank in ranks.items() if rank == max(ranks.values())]
        if best and ranks[best[0]] == 1:
            best = best[-1:]  # the others only wrap the data set
        chosen.append(best)
        for key in best[1:]:
            passed_over[key].add(best[0])
    # In x/a, x/b and y/a, either level may be the patients.
    return [
        Folder(names[best[0]], best[0], any(len(passed_over[key]) > 1 for key in best[1:])) if best else None
        for names, best in zip(candidates, chosen, strict=True)
    ]


def people(clues: Sequence[set[Hashable]]) -> list[list[int]]:
    """The indices of `clues`, grouped so that any two which share a clue are together."""
    sharing = defaultdict(list)
    for index, own in enumerate(clues):
        for clue in own:
            sharing[clue].append(index)
    groups, seen = [], set()
    for first in range(len(clues)):
        group, waiting = [], [first]
        while waiting:
            if (index := waiting.pop()) not in seen:
                seen.add(index)
                group.append(index)
                waiting += [other for clue in clues[index] for other in sharing.pop(clue, [])]
        if group:
            groups.append(sorted(group))
    return groups
