"""Find each case's stack among the output of a method, whatever its files are called."""

import logging
import re
from pathlib import Path

from ldct_ext.data.pairing import Case, check_anatomy, lines_up, mismatch
from ldct_ext.errors import InputError
from ldct_ext.scans.catalogue import Scan
from ldct_ext.scans.stack import Stack

logger = logging.getLogger(__name__)


def match(cases: list[Case], scans: list[Scan], root: Path) -> list[tuple[Stack, Scan]]:
    """Position decides. Where stacks share positions, the source that a header names does, and then the path."""
    references = {case.full.uid for case in cases if case.low} - {""}
    waiting = dict(enumerate((stack, scan) for scan in scans for stack in scan.stacks))
    usable = [n for n, (stack, _) in waiting.items() if stack.source_uid not in references]
    ranks = [{n: (lines_up(waiting[n][0], case.full), *_likeness(case, *waiting[n])) for n in usable} for case in cases]
    matched = {}
    # The surest matches go first, so that a case without an output cannot take another's.
    for number in sorted(range(len(cases)), key=lambda n: max(ranks[n].values(), default=()), reverse=True):
        case, rank = cases[number], ranks[number]
        if not (left := sorted(rank.keys() & waiting.keys(), key=rank.__getitem__, reverse=True)):
            raise InputError(f"{root}: has no scan for {case.path}")
        stack, scan = matched[number] = waiting.pop(left[0])
        if not lines_up(stack, case.full):
            raise InputError(
                f"{root}: nothing lines up with {case.path}; nearest is {scan.path}: {mismatch(stack, case.full)}"
            )
        if left[1:] and rank[left[1]] == rank[left[0]]:
            raise InputError(f"{scan.path} and {waiting[left[1]][1].path} both fit {case.path}; name the folders alike")
        check_anatomy(stack, case.full, f"{scan.path} and the reference for {case.path}")
    for stack, scan in waiting.values():
        logger.warning("Not scored: %d slices in %s that match no reference", len(stack), scan.path)
    return [matched[number] for number in range(len(cases))]


def _likeness(case: Case, stack: Stack, scan: Scan) -> tuple[bool, bool, int]:
    known = {case.full.uid, case.low.uid if case.low else ""} - {""}
    same_kernel = bool(scan.series and scan.series.kernel == case.kernel)
    ours, theirs = (set(re.findall(r"[^\W_]+", str(path.absolute()))) for path in (case.path, scan.path))
    return bool(known & {stack.uid, stack.source_uid}), same_kernel, len(ours & theirs)
