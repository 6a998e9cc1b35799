"""Data sets as they are downloaded."""

import numpy as np
import pytest
from samples import ct_image, ct_series, nifti, noisy, pairs, save, train, write_json

from ldct_ext import InputError
from ldct_ext.data.layouts import find_cases
from ldct_ext.data.splits import Split


def mayo(root):
    for size in ("1mm", "3mm"):
        pairs(root, ("L067", "L506"), f"quarter_{size}", f"full_{size}", suffix=".IMA", PatientID="Anonymous")
    return root, {"L067", "L506"}


def mayo_archive(root):
    for patient in ("L067", "L506"):
        ct_series(root / "3mm B30" / "QD_3mm" / "quarter_3mm" / patient / "quarter_3mm", noise=40)
        ct_series(root / "3mm B30" / "FD_3mm" / "full_3mm" / patient / "full_3mm", noise=10)
    return root, {"L067", "L506"}


def tcia(root):
    for patient in ("C002", "L004", "N005"):
        folder = root / "LDCT-and-Projection-data" / patient
        ct_series(folder / "12-23-2021-NA-NA-1" / "1.000000-Full dose images-631", noise=10, PatientID=patient)
        ct_series(folder / "12-23-2021-NA-NA-2" / "1.000000-Low Dose Images-398", noise=40, PatientID=patient)
        projection = ct_image(noisy(), SeriesDescription="Low dose projections", ImagePositionPatient=None)
        save(projection, folder / "08-23-2018" / "1.000000-Low dose projections-222" / "1.dcm")
    ct_series(root / "LDCT-and-Projection-data" / "L999" / "study" / "2.000000-Full dose images-1")
    return root, {"C002", "L004", "N005"}


def piglet(root):
    for number, (exposure, noise) in enumerate([(30, 40), (300, 10), (150, 40), (75, 40), (15, 40)]):
        ct_series(
            root / "DICOM" / "PA0" / "ST0" / f"SE{number}", noise=noise, suffix="", Exposure=exposure, PatientID="pig"
        )
    return root, {"pig"}


def plain(root):
    return pairs(root), {"A", "B"}


def volumes(root):
    for low, full in (("A/low.nii.gz", "A/full.nii.gz"), ("B_low.nii", "B_full.nii"), ("low/C.nii", "full/C.nii")):
        nifti(root / low, noise=40), nifti(root / full, noise=10)
    return root, {"A", "B", "C"}


def datalist(root):
    entries = [{"image": f"{name}/x", "label": f"{name}/y", "patient": name} for name in "AB"]
    pairs(root, low="x", full="y")
    return write_json(root / "list.json", {"training": entries[:1], "validation": entries[1:]}), {"A", "B"}


@pytest.mark.parametrize("layout", [mayo, mayo_archive, tcia, piglet, plain, volumes, datalist])
def test_each_layout_pairs_up_and_trains(tmp_path, layout):
    dataset, patients = layout(tmp_path / "data")
    cases = find_cases(dataset)
    assert {case.patient for case in cases} == patients
    for case in cases:
        assert np.array_equal(list(case.low), [noisy(n, 40) for n in range(3)])
        assert np.array_equal(list(case.full), [noisy(n, 10) for n in range(3)])
    train("ldct_ddpm", dataset, tmp_path / "out")
    assert (tmp_path / "out" / "models" / "model.pt").exists()


def test_regions_and_doses(tmp_path):
    assert [case.region for case in find_cases(tcia(tmp_path / "tcia")[0])] == ["chest", "abdomen", "head"]
    root, _ = piglet(tmp_path / "piglet")
    assert [case.path.name for case in find_cases(root, dose=0.25)] == ["SE3"]
    with pytest.raises(InputError, match=r"doses found: 0\.05, 0\.1, 0\.25, 0\.5"):
        find_cases(root, dose=0.7)


def test_routine_scans_belong_to_their_patient_id(tmp_path):
    for folder, patient in (("a", "1"), ("b", "1"), ("c", "2")):
        ct_series(tmp_path / folder, PatientID=patient)
    assert [(case.patient, case.low) for case in find_cases(tmp_path)] == [("1", None), ("1", None), ("2", None)]


@pytest.mark.parametrize(
    ("low", "cause"),
    [
        ({"positions": [0, 2]}, r"1 missing \(at 4 mm\)"),
        ({"positions": [1, 3, 5]}, "3 missing .* and 3 extra"),
        ({"PixelSpacing": [0.7, 0.7]}, "pixel spacing"),
        ({"slices": [noisy()[:48]] * 3}, "48x64"),
        ({"slices": [np.roll(noisy(), 3, axis=0)] * 3}, "different anatomy"),
    ],
)
def test_a_misaligned_pair_is_refused_by_name(tmp_path, low, cause):
    ct_series(tmp_path / "P7" / "full"), ct_series(tmp_path / "P7" / "low", **low)
    with pytest.raises(InputError, match=f"P7/low.*{cause}"):
        find_cases(tmp_path)


@pytest.mark.parametrize(
    ("entry", "cause"),
    [({"lable": "y"}, "'lable' is not"), ({"dose": "25%"}, "'dose' is a number"), ({"label": 7}, "one path")],
)
def test_a_bad_datalist_entry_is_named(tmp_path, entry, cause):
    with pytest.raises(InputError, match=f"entry 1 of 'training': .*{cause}"):
        find_cases(write_json(tmp_path / "LIST.JSON", {"training": [{"image": "x"} | entry]}))


@pytest.mark.parametrize("folders", [("P/low", "P/full"), ("P",)], ids=["pairs", "routine"])
def test_padding_does_not_hide_offset_values(tmp_path, folders):
    for folder in folders:
        ct_series(tmp_path / "data" / folder, 1, slices=[np.where(noisy() < -990, -2000, noisy() + 1024)])
    with pytest.raises(InputError, match="not Hounsfield"):
        train("ldct_ddpm", tmp_path / "data", tmp_path / "out")


def test_splits_are_by_patient_and_can_be_saved(tmp_path):
    root, _ = mayo(tmp_path / "data")
    split = Split(root, "cecdm")
    assert split.patients() == {"training": ["L067"], "validation": ["L506"]} and len(split.validation) == 2
    assert Split(root, str(write_json(tmp_path / "split.json", split.patients()))).patients() == split.patients()
    assert sorted(map(len, Split(root).patients().values())) == [1, 1]
    with pytest.raises(InputError, match="no patient L999"):
        Split(root, "L999")
