"""Nobody is on both sides of a split, and no noisy scan passes for a clean one."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pydicom import dcmread
from pydicom.uid import RLELossless
from samples import ct_series, nifti, noisy, pairs, write_json

from ldct_ext import InputError
from ldct_ext.data.layouts import find_cases
from ldct_ext.data.patients import people
from ldct_ext.data.splits import Split
from ldct_ext.physics.phantom import scanned

ANON = "Anonymous"


def water(noise, seed=0):
    """Noise can be measured well here, which the 64 pixels of the body phantom do not allow."""
    return scanned(np.pad(np.zeros((64, 64), np.float32), 4, constant_values=-1000), 3, noise, seed).round()


def patients_of(dataset):
    return [case.patient for case in sorted(find_cases(dataset), key=lambda case: case.path)]


@pytest.mark.parametrize(
    "layout",
    [
        [("L067/1mm D45", "L067", "L067"), ("L067/3mm B30", "L067", "L067"), ("L096/3mm B30", "L096", "L096")],
        [("L067/1mm D45", ANON, "L067"), ("L067/3mm B30", ANON, "L067"), ("L096/3mm B30", ANON, "L096")],
        [("1mm/L067", ANON, "L067"), ("3mm/L067", ANON, "L067"), ("3mm/L096", ANON, "L096")],
        [("1mm/ann", ANON, "ann"), ("3mm/ann", ANON, "ann"), ("3mm/bob", ANON, "bob")],
        [("x/L067", ANON, "L067"), ("y/L067", ANON, "L067"), ("y/L096", ANON, "L096")],
        [("ann/series1", ANON, "ann"), ("ann/series2", ANON, "ann"), ("bob/series1", ANON, "bob")],
        [("ann/x", "1", "ann|1"), ("ann/y", "1", "ann|1"), ("bob/x", "2", "bob|2")],
        [("ann", "1", "1"), ("bob", "2", "bob|2"), ("cat", "1", "1")],
        [("ann_1mm", ANON, "ann"), ("ann_3mm", ANON, "ann"), ("bob_3mm", ANON, "bob_3mm")],
        [("ann/x", "ann", "ann"), ("ann/y", "ann", "ann")],
        [("1mm", "7", "data|7"), ("3mm", "7", "data|7")],
        [("visit_a", "7", "data|7"), ("visit_b", "7", "data|7")],
        [("ann/2019-03-01", ANON, "ann"), ("ann/2021-03-01", ANON, "ann"), ("bob/2019-03-01", ANON, "bob")],
        [("train/ann", ANON, "ann"), ("train/bob", ANON, "bob"), ("val/cat", ANON, "cat")],
    ],
    ids=lambda layout: " ".join(f"{folder}={patient_id}" for folder, patient_id, _ in layout),
)
@pytest.mark.parametrize("paired", [True, False], ids=["pairs", "routine"])
def test_one_person_has_one_name(tmp_path, layout, paired):
    """A pair goes by its folder where it can, and a routine scan by its PatientID: "folder|id"."""
    root = tmp_path / "data"
    for folder, patient_id, _ in layout:
        pairs(root, [folder], PatientID=patient_id) if paired else ct_series(root / folder, PatientID=patient_id)
    assert patients_of(root) == [name.split("|")[0 if paired else -1] for _, _, name in layout]
    assert not any(case.ambiguous for case in find_cases(root))


def test_a_pair_that_was_anonymised_apart_is_one_patient(tmp_path):
    for number, folder in enumerate(["ann/full", "ann/low", "bob/full", "bob/low"]):
        ct_series(tmp_path / folder, PatientID=f"ID{number}")
    assert patients_of(tmp_path) == ["ann", "bob"]


@pytest.mark.parametrize(
    "files",
    [
        {"imagesTr/liver_1": "liver_1", "imagesTr/liver_2": "liver_2", "imagesTs/liver_3": "liver_3"},
        {"mine/img01": "img01", "mine/img02": "img02"},
        {"imagesTr/a_1_0000": "a_1", "imagesTr/a_1_0001": "a_1", "imagesTr/a_2_0000": "a_2_0000"},
        {"ann/arterial": "ann", "ann/venous": "ann", "bob/ct": "bob", "cat/ct": "cat"},
    ],
)
def test_volumes_belong_to_their_file_or_their_patients_folder(tmp_path, files):
    for name in files:
        nifti(tmp_path / f"{name}.nii.gz")
    assert patients_of(tmp_path) == list(files.values())


def test_a_volume_beside_a_patients_dicom_is_theirs(tmp_path):
    ct_series(tmp_path / "ann" / "a", PatientID="1"), ct_series(tmp_path / "bob" / "b", PatientID="2")
    nifti(tmp_path / "ann" / "converted.nii")
    assert patients_of(tmp_path) == ["1", "1", "2"]


def test_folders_that_read_both_ways_need_a_datalist(tmp_path):
    for folder in ("x/a", "x/b", "y/a"):
        ct_series(tmp_path / folder, PatientID=ANON)
    with pytest.raises(InputError, match="datalist, each with its 'patient'"):
        Split(tmp_path)


@given(st.lists(st.sets(st.integers(0, 12), max_size=3), max_size=12))
def test_people_share_no_clue(clues):
    groups = people(clues)
    assert sorted(index for group in groups for index in group) == list(range(len(clues)))
    pooled = [set().union(*(clues[index] for index in group)) for group in groups]
    assert sum(map(len, pooled)) == len(set().union(*clues))
    for group in filter(lambda group: len(group) > 1, groups):
        assert all(any(clues[a] & clues[b] for b in group if b != a) for a in group)


@pytest.mark.parametrize("held_out", [None, []])
def test_one_patient_is_validated_on_a_block_that_no_training_slice_overlaps(tmp_path, held_out):
    slices = [noisy(0, 10) + n for n in range(20)]
    for folder in ("thin/low", "thin/full", "thick/low", "thick/full"):
        ct_series(tmp_path / "L067" / folder, 20, slices=slices)
    split = Split(tmp_path, held_out)
    assert split.patients() == {"training": ["L067"], "validation": []} and "separate block" in split.summary()
    for cases, wanted in ((split.training, range(17)), (split.validation, range(18, 20))):
        assert len(cases) == 2
        for stack in (stack for case in cases for stack in (case.low, case.full)):
            assert np.array_equal(list(stack), [slices[n] for n in wanted])
            assert list(stack.positions) == [2 * n for n in wanted] and len(stack.joined) == len(wanted) - 1


def test_one_slice_cannot_both_train_and_validate(tmp_path):
    with pytest.raises(InputError, match="too few slices"):
        Split(ct_series(tmp_path, 1))


def two_doses(root, low, full, low_kernel="B30f"):
    ct_series(root / "A" / low, 1, slices=[water(40)], ConvolutionKernel=low_kernel)
    ct_series(root / "A" / full, 1, slices=[water(15, 1)], ConvolutionKernel="B30f")
    return root


def test_two_doses_at_the_same_positions_are_a_pair_or_an_error(tmp_path):
    (case,) = find_cases(two_doses(tmp_path / "named", "noisy", "clean"))
    assert np.array_equal(case.low.read(0), water(40))
    with pytest.raises(InputError, match=r"A/x .* and .*A/y .* show the same slices"):
        find_cases(two_doses(tmp_path / "unnamed", "x", "y"))
    assert len(find_cases(two_doses(tmp_path / "kernels", "x", "y", low_kernel="B70f"))) == 2


def test_a_swapped_pair_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"A/full is noisier .* than its low-dose partner .*A/low"):
        Split(two_doses(tmp_path, "full", "low"))


def test_fine_tuning_takes_noisy_scans_as_targets_only_if_they_are_declared_routine(tmp_path):
    for patient, noise in (("ann", 8), ("bob", 8), ("cat", 35), ("dan", 35)):
        ct_series(tmp_path / patient, slices=[water(noise)] * 3, PatientID=patient)
    assert [case.patient for case in Split(tmp_path, "ann").training] == ["bob", "cat", "dan"]
    split = Split(tmp_path, "ann", finetune=True)
    assert [case.patient for case in split.training] == ["bob"]
    assert split.patients() == Split(tmp_path, "ann").patients()
    assert "too noisy to fine-tune on: 6 slices of 2 patients" in split.summary()
    assert not any(name in split.summary() for name in ("ann", "bob", "cat", "dan"))
    with pytest.raises(InputError, match=r"with \d\d HU of noise, the scans may be low dose"):
        Split(tmp_path / "cat", finetune=True)
    declared = write_json(tmp_path / "list.json", {"training": [{"image": "cat", "dose": 1}], "validation": ["ann"]})
    assert len(Split(declared, finetune=True).training) == 1


@pytest.mark.parametrize("compressed", [False, True])
def test_a_cut_file_is_named_before_training_starts(tmp_path, compressed):
    path = ct_series(tmp_path, 12) / "002.dcm"
    if compressed:
        image = dcmread(path)
        image.compress(RLELossless)
        image.save_as(path)
    assert Split(tmp_path).training
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match=r"002\.dcm.*cut short"):
        Split(tmp_path)


@pytest.mark.parametrize(
    ("sections", "cause"),
    [
        ({"validation": [{"image": "A/low", "label": "./B/../A/full"}]}, "in both 'training' and 'validation'"),
        ({"val": [{"image": "B/low", "label": "B/full"}]}, "section 'val'"),
        ({"validation": "B/full"}, "must be a list"),
        ({"validation": [{"image": "B/low", "dose": 0.25}]}, "needs a full-dose 'label'"),
        ({"training": [{"image": "A/full", "patient": name} for name in "xy"]}, "'x' and 'y' share a scan"),
    ],
)
def test_a_datalist_that_would_mislead_is_refused(tmp_path, sections, cause):
    content = {"training": [{"image": "A/low", "label": "A/full"}]} | sections
    with pytest.raises(InputError, match=cause):
        Split(write_json(pairs(tmp_path) / "list.json", content))


def test_null_means_absent_in_a_datalist(tmp_path):
    entries = [{"image": f"{name}/full", "label": None, "patient": None} for name in "AB"]
    content = {"name": "mine", "labels": {"0": "air"}, "training": entries, "test": None}
    assert patients_of(write_json(pairs(tmp_path) / "list.json", content)) == ["A/full", "B/full"]


def test_a_datalist_reads_arrays_and_pngs_in_hu(tmp_path):
    low, full = (np.array([noisy(n, noise) for n in range(11)]).clip(-1024) for noise in (40, 10))
    np.save(tmp_path / "low.npy", (low + 1024) / 4096), np.save(tmp_path / "full.npy", (full + 1024) / 4096)
    (tmp_path / "pngs").mkdir()
    for n, hu in enumerate(full):
        Image.fromarray((hu + 32768).astype(np.uint16)).save(tmp_path / "pngs" / f"slice{n}.png")
    entries = [{"image": "low.npy", "label": "full.npy"}, {"image": "pngs", "slope": 1, "intercept": -32768}]
    content = {"slope": 4096, "intercept": -1024, "spacing": [2, 0.7, 0.8], "training": entries}
    arrays, pngs = find_cases(write_json(tmp_path / "list.json", content))
    assert np.allclose([list(arrays.low), list(arrays.full), list(pngs.full)], [low, full, full], atol=1e-3)
    assert pngs.full.spacing == (0.7, 0.8) and all(pngs.full.joined) and pngs.full.positions[1] == 2


def test_single_slices_must_say_whose_they_are(tmp_path):
    entries = [{"image": f"L067_{n}.npy"} for n in range(2)]
    entries += [{"image": f"x{n}.npy", "patient": patient} for n, patient in enumerate([17, 17.0])]
    for entry, noise in zip(entries, (10, 40, 10, 40), strict=True):
        np.save(tmp_path / entry["image"], water(noise))
    content = {"slope": 1, "intercept": 0, "spacing": [1, 1], "training": entries}
    assert patients_of(write_json(tmp_path / "list.json", content)) == ["L067", "L067", "17", "17"]
    with pytest.raises(InputError, match="needs its 'patient'"):
        find_cases(write_json(tmp_path / "list.json", content | {"training": ["x0.npy"]}))


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"slope": None}, "needs a 'slope'"),
        ({"spacing": 0.7}, "needs a 'spacing'"),
        ({"slope": 1, "intercept": 0}, "not Hounsfield"),
        ({"image": "8bit.png"}, "16-bit grey PNG"),
        ({"image": "pickled.npy"}, "cannot be read"),
        ({"image": "missing.npy"}, "cannot be read"),
    ],
)
def test_an_array_that_cannot_be_put_in_hu_is_refused(tmp_path, entry, cause):
    np.save(tmp_path / "unit.npy", (noisy()[None].repeat(3, 0).clip(-1024) + 1024) / 4096)
    np.save(tmp_path / "pickled.npy", np.array([[{}]]))
    Image.new("L", (64, 64)).save(tmp_path / "8bit.png")
    entry = {"image": "unit.npy", "slope": 4096, "intercept": -1024, "spacing": [0.7, 0.7]} | entry
    with pytest.raises(InputError, match=cause):
        Split(write_json(tmp_path / "list.json", {"training": [entry]}))
