"""The dose study under processing whose effect is known, and the report."""

import json
from datetime import date

import numpy as np
import pytest
from samples import ct_series
from scenes import abdomen, chest, discs, head, source_of, with_noise
from scipy import ndimage

from ldct_ext.errors import InputError
from ldct_ext.qa import blocks
from ldct_ext.qa.advice import advise
from ldct_ext.qa.scan import scan_tests
from ldct_ext.qa.sections.scan import scan_section


@pytest.fixture(autouse=True)
def small_budget(monkeypatch):
    monkeypatch.setattr(blocks, "DENOISED_PIXELS", 120 * 160**2)


def study(process, scene, doses=(1, 0.25), count=10, noise=15):
    tissues = scan_tests(process, source_of(with_noise(scene, noise, count)), doses)
    advice = advise(tissues, 1)
    section = scan_section(tissues, advice, {})
    return tissues, advice, section, [check.test for check in section.checks if not check.passed]


def test_doing_nothing_keeps_every_lesion_and_fails():
    (tissue,), advice, section, failed = study(iter, abdomen())
    full, quarter = tissue.doses
    assert failed == ["Noise removed"] and "FAILS" in section.verdict
    assert [lesion.contrast_kept.value for lesion in quarter.lesions] == pytest.approx([1] * 6)
    assert [full.noise.input.hu, quarter.noise.input.hu] == pytest.approx([15, 30], rel=0.1)
    assert quarter.gain.value == pytest.approx(1) and quarter.against_full_dose.output.high < 0.8
    assert (advice.noise_matches_at, advice.detectability_matches_at) == (1, 1)


def test_a_blur_matches_the_noise_of_full_dose_but_not_its_detectability():
    def blurring(stack):
        return (ndimage.gaussian_filter(hu, 1) for hu in stack)

    (tissue,), advice, section, failed = study(blurring, abdomen())
    assert (advice.noise_matches_at, advice.detectability_matches_at) == (0.25, 1)
    assert "These differ" in str(section) and "Lesion contrast kept" in failed

    def weaker(stack):
        pairs = zip(stack, blurring(stack), strict=True)
        return (hu + advice.strengths[1] * (blurred - hu) for hu, blurred in pairs)

    least_kept = min(lesion.contrast_kept.value for lesion in study(weaker, abdomen(), [1])[0][0].doses[0].lesions)
    assert least_kept == pytest.approx(0.71, abs=0.012) and tissue.doses[0].gain.value == pytest.approx(1, abs=0.1)


def test_the_advised_strength_gives_the_noise_of_full_dose():
    scene = abdomen()

    def shrinking(stack):
        return (scene + 0.2 * (hu - scene) for hu in stack)

    (tissue,), advice, *_ = study(shrinking, scene, (1, 0.8))
    assert [lesion.contrast_kept.value for lesion in tissue.doses[0].lesions] == pytest.approx([0.2] * 6, abs=0.001)
    assert advice.strengths == {1: 0.35, 0.8: 0.15}  # 1 - 0.8 s is 0.7 at 0.375, and the root of 0.8 at 0.13


def test_averaging_slices_helps_with_spheres_and_fades_what_lies_in_one():
    def averaging(stack):
        return iter(ndimage.uniform_filter1d(np.array(list(stack)), 3, axis=0))

    (tissue,), *_, failed = study(averaging, abdomen(), [1], count=20)
    results = {str(each.lesion): each for each in tissue.doses[0].lesions}
    assert results["10 mm, -20 HU sphere"].against_full_dose.low > 1.2
    disc = results["6 mm, -20 HU disc in one slice"]
    assert disc.contrast_kept.value == pytest.approx(1 / 3, abs=0.05) and disc.against_full_dose.high < 0.8
    assert "Lesion contrast kept" in failed


@pytest.mark.parametrize(("scene", "tissues"), [(chest, ["soft tissue", "lung"]), (head, ["brain"])])
def test_the_lesions_suit_the_scan(scene, tissues):
    assert [each.tissue for each in study(iter, scene(), [1], noise=6)[0]] == tissues


def test_anatomy_in_the_regions_does_not_make_a_noisier_scan_match():
    rows, columns = np.indices(abdomen().shape)
    fine_anatomy = 25 * np.sin(rows) * np.sin(columns) * (rows > 50)
    (tissue,), advice, *_ = study(iter, abdomen() + fine_anatomy, (1, 0.6), noise=4)
    assert tissue.doses[1].noise.output.hu < 1.1 * tissue.doses[0].noise.input.hu and advice.noise_matches_at == 1


def test_a_denoiser_that_weighs_the_whole_slice_is_given_whole_slices(monkeypatch):
    monkeypatch.setattr(blocks, "SIDE_PIXELS", (96, 96))
    scene = abdomen()

    def smoothing(share):
        return lambda stack: (hu + share(hu) * (ndimage.gaussian_filter(hu, 1) - hu) for hu in stack)

    local, by_area = (
        study(smoothing(share), scene, [1], count=4)[0][0].doses[0]
        for share in (lambda hu: np.mean(scene > -500), lambda hu: np.mean(hu > -500))
    )
    assert (local.example.input.shape, by_area.example.input.shape) == ((96, 96), scene.shape)
    assert by_area.noise.output.hu == pytest.approx(local.noise.output.hu, rel=0.03)


def test_one_slice_is_enough():
    assert study(iter, abdomen(), count=1)[3] == ["Noise removed"]


def test_a_long_scan_is_tested_where_its_tissue_is_and_costs_no_more():
    hu = np.broadcast_to(discs((0, 0, 100, -100)), (2000, 160, 160)).astype(np.float32)
    hu[1500:1600] = with_noise(abdomen(), 15, 100)
    lengths = []

    def counting(stack):
        lengths.append(len(stack))
        return iter(stack)

    (tissue,) = scan_tests(counting, source_of(hu), [1])
    assert 1500 < tissue.slices[0] < tissue.slices[1] <= 1600 and sum(lengths) <= 122


@pytest.mark.parametrize(
    ("scene", "noise", "cause"),
    [
        (discs((0, 0, 100, -100)), 10, "too little even"),
        (discs((0, 0, 22, 50)), 10, "too little"),
        (abdomen(), 0, "no noise"),
    ],
)
def test_a_scan_that_cannot_be_tested_is_refused(scene, noise, cause):
    with pytest.raises(InputError, match=cause):
        study(iter, scene, count=2, noise=noise)


def test_the_report_can_be_filed(tmp_path, ldct):
    tags = {"PixelSpacing": [1.5, 1.5], "Manufacturer": "<b>Maker", "ConvolutionKernel": "Soft7", "CTDIvol": 12.5}
    for number, count in ((7, 4), (8, 1)):
        slices = with_noise(abdomen(), 15, count)
        ct_series(tmp_path / "Doe" / str(number), count, slices=slices, SeriesNumber=number, **tags)
    rods = with_noise(discs((0, 0, 110, 0), (50, 0, 14, 300)), 10, 2)
    ct_series(tmp_path / "phantom", 2, slices=rods, PixelSpacing=[1.5, 1.5])
    inputs = "--scan", tmp_path / "Doe", "--doses", "0.5", "--phantom", tmp_path / "phantom"
    printed = ldct("qa", tmp_path / "out", "--strength", 0, "--slices", 2, *inputs)
    page, stored = ((tmp_path / "out" / name).read_text() for name in ("qa.html", "qa.json"))

    for text in (printed, page):
        places = [text.index(words) for words in ("Your scan", "Your phantom", "Simulated phantom", "strength=0")]
        assert places == sorted(places) and "HU disc in one slice" in text
        assert all(fact in text for fact in ("Soft7", "CTDIvol 12.5 mGy", "3 mm", "7 (the longest"))
    assert "&lt;b&gt;Maker" in page and str(date.today()) in page
    words = "".join(part.partition('"')[2] for part in ('"' + page + stored).split("base64,"))
    assert not any(name in words for name in ("Doe", "Made", "HEADER-ID"))

    results = json.loads(stored)
    assert not results["passed"]
    for part in ("scan", "phantom", "simulated"):
        assert [test["test"] for test in results[part]["tests"] if not test["passed"]] == ["Noise removed"]
    assert [result["dose"] for result in results["scan"]["tissues"][0]["doses"]] == [1, 0.5]
    assert results["phantom"]["rods"][0]["ct_number_hu"]["input"] == pytest.approx(300, abs=2)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--doses", "0.5"], "needs --scan"),
        (["--scan", ".", "--doses", "100,50"], "not 100"),
        (["--scan", ".", "--doses", "nan"], "not nan"),
        (["--scan", ".", "--doses", ".1,.2,.3,.4,.5,.6"], "at most 6"),
        (["--slices", "0"], "from 2 to 1000"),
    ],
)
def test_bad_settings_get_one_line(tmp_path, ldct, arguments, cause):
    assert cause in ldct("qa", tmp_path / "out", *arguments, fails=True) and not (tmp_path / "out").exists()
