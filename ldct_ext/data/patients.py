"""Tell whose each scan is, from its PatientID and the names on its path.

Taking two people for one costs little, while taking one for two puts a person on both sides of a split. So every rule
leans towards merging, and a path that can be read either way is marked as ambiguous.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path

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
        | pre | post | baseline | follow[-_ ]?up | siemens | philips | toshiba | canon | ge
        | (?:images|labels)(?:tr|ts)? | train(?:ing)? | val(?:idation)? | test(?:ing)? | data(?:set)? | dicom | nifti
        | (?:ct|image|scan|volume|serie)s?$ | (?:site|cent(?:er|re)|hospital|cohort|fold)[-_ ]?[a-z0-9]{1,2}
    )(?![a-z0-9]) | (?<=\d)_000\d$  # nnU-Net's channel number
    """,
    re.I | re.X,
)
# It may count a patient's scans, or the patients.
NUMBERED_SCAN = re.compile(
    r"""(?:scan|series|study|exam|visit|session|day|phase|se|st|s|ct|img|image|volume)(?:[-_ ]?\d+|[-_ ][a-z])
    | (?:19|20)\d\d(?:[-_.]?[01]\d[-_.]?[0-3]\d)? | \d\d-\d\d-\d{4}.*  # dates
    """,
    re.I | re.X,
)


@dataclass(frozen=True)
class Patient:
    name: str
    ambiguous: bool  # whether another reading of the path would give another patient


@dataclass(frozen=True)
class Evidence:
    """What says whose one scan is."""

    patient_id: str  # or "", if it has none that can be trusted
    names: Sequence[str]  # on its path
    folder: str  # the one of them that stands for the patient, or else the data set's own name
    key: str  # the same for every spelling of that, such as L067_1mm and L067_3mm
    pair_key: str | None  # what it shares with its partner, if it is in a pair
    ambiguous: bool


def identify(
    scans: Sequence[Scan], paths: Sequence[Sequence[str]], pair_keys: Sequence[str | None], root: Path
) -> list[Patient]:
    """Each scan's patient. `paths` holds, for each, the names below `root` that may be a person's."""
    ids = patient_ids(scans)
    one_id_for_all = not ids_tell_apart(scans, ids)
    root_name = next(filter(PATIENT_CODE.fullmatch, reversed(root.parts[-3:])), root.name)
    evidence = []
    for patient_id, names, pair_key, folder in zip(ids, paths, pair_keys, _patient_folders(scans, paths), strict=True):
        name, key, ambiguous = folder or (root_name, root_name, False)
        overruled = one_id_for_all and pair_key is not None and folder and not NUMBERED_SCAN.fullmatch(key)
        evidence.append(Evidence("" if overruled else patient_id, names, name, key, pair_key, ambiguous))

    groups = people(_clues(evidence))
    owners = Counter(name for group in groups for name in {name for n in group for name in paths[n]})
    patients: dict[int, Patient] = {}
    for group in groups:
        own = [evidence[n] for n in group]
        ambiguous = any(each.ambiguous and not each.patient_id for each in own)
        patients |= dict.fromkeys(group, Patient(_name(own, owners, None if groups[1:] else root_name), ambiguous))
    return [patients[n] for n in range(len(scans))]


def _clues(evidence: Sequence[Evidence]) -> list[set[Hashable]]:
    folders_without_id = {each.key for each in evidence if not each.patient_id}
    pair_sizes = Counter((each.key, each.pair_key) for each in evidence)
    clues: list[set[Hashable]] = []
    for each in evidence:
        paired = each.pair_key is not None
        clues.append({each.patient_id or each.key})
        if each.key in folders_without_id or (paired and code_in(each.key)):
            clues[-1].add(each.key)
        if paired and pair_sizes[each.key, each.pair_key] == 2:  # the two may have been anonymised apart
            clues[-1].add((each.key, each.pair_key))
    return clues


def _name(own: Sequence[Evidence], owners: Counter[str], sole_name: str | None) -> str:
    """Routine scans go by their PatientID, and pairs by a folder that the patient has to themselves."""
    first = max(own, key=lambda each: bool(each.patient_id))
    shared = [name for name in first.names if all(name in each.names for each in own)]
    if not first.patient_id:
        return first.folder if first.folder in shared else first.key
    if first.pair_key is None:
        return first.patient_id
    folders = [name for name in shared if owners[name] == 1 and person_key(name)]
    return next(filter(code_in, folders), folders[-1] if folders else sole_name or first.patient_id)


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


def _patient_folders(scans: Sequence[Scan], paths: Sequence[Sequence[str]]) -> list[tuple[str, str, bool] | None]:
    """For each scan, the outermost name that is most like a patient's, its key, and whether it is in doubt."""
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
        (names[best[0]], best[0], any(len(passed_over[key]) > 1 for key in best[1:])) if best else None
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
