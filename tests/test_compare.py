"""The page of `ldct compare`, as a browser shows it."""

import shutil

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright
from samples import ct_series, nifti
from scenes import abdomen, chest, head, with_noise

from ldct_ext.reports import viewer

OFFLINE = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
OFFLINE += ["--disable-component-update", "--disable-sync"]
PIXELS = {"PixelSpacing": [1.5, 1.5]}


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)


def pair(folder, scene, count=4, **tags):
    """The second has half the noise of the first, and reads 3 HU higher."""
    for name, noise, shift in (("before", 20, 0), ("after", 10, 3)):
        ct_series(folder / name, count, slices=with_noise(scene + shift, noise, count), **PIXELS, **tags)
    return folder / "before", folder / "after", folder / "page.html"


def test_the_page_scrolls_zooms_windows_and_reads_out_ct_numbers(tmp_path, ldct, browser):
    # Each slice has its own level, and a spot in its upper left quarter.
    before = np.full((5, 64, 64), -1000.0)
    before[:, 2:62, 2:62] = 100 * np.arange(5)[:, None, None]
    before[:, 12:20, 12:20] = 2000
    ct_series(tmp_path / "a", 5, slices=before, ConvolutionKernel="<img src=x>")
    ct_series(tmp_path / "b", 5, slices=before - 7)
    ldct("compare", tmp_path / "a", tmp_path / "b", tmp_path / "page.html")
    page, requests, errors = browser.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", errors.append)
    page.goto((tmp_path / "page.html").as_uri())
    canvas, values = page.locator("canvas").first, page.locator("output")
    side = canvas.bounding_box()["width"]

    def grey():
        return canvas.evaluate("c => c.getContext('2d').getImageData(c.width * 0.7, c.height * 0.7, 1, 1).data[0]")

    canvas.hover()
    expect(values).to_have_text(["200 HU", "193 HU", "7 HU"])
    assert grey() == pytest.approx(255 * 360 / 400, abs=1)
    page.mouse.wheel(0, 100)
    expect(values).to_have_text(["100 HU", "93 HU", "7 HU"])
    page.keyboard.press("End")
    expect(page.locator("#place")).to_contain_text("Slice 5 of 5")
    page.get_by_role("button", name="bone").click()
    expect(page.locator(".range").first).to_have_text("-500 to 1300 HU")
    assert grey() == pytest.approx(255 * 900 / 1800, abs=1)

    canvas.hover(position={"x": side / 4, "y": side / 4})
    expect(values.first).to_have_text("2000 HU")
    for _ in range(6):
        page.keyboard.press("+")
    canvas.hover()
    expect(values.first).to_have_text("2000 HU")

    page.keyboard.press("v")
    expect(page.locator("#place")).to_contain_text("Through row")
    canvas.hover(position={"x": side / 2, "y": side * (0.5 - 4 / 51.2)})  # the head is at the top
    expect(values.first).to_have_text("400 HU")

    expect(page.locator(".facts")).to_contain_text("<img src=x>")
    assert not errors and [url for url in requests if not url.startswith("data:")] == [page.url]


@pytest.mark.parametrize(("scene", "window"), [(abdomen, "soft tissue"), (chest, "lung"), (head, "brain")])
def test_the_window_suits_the_scan_and_the_figures_are_right(tmp_path, ldct, scene, window):
    printed = ldct("compare", *pair(tmp_path, scene()))
    assert f'"window": "{window}"' in (tmp_path / "page.html").read_text()
    noise, shifts = printed.splitlines()[:2]
    assert [float(part.split()[0]) for part in noise.split(": ")[1].split(", ")] == pytest.approx([20, 10], rel=0.06)
    measured = {part.rpartition(" ")[0]: float(part.split()[-1]) for part in shifts.split(": ")[1].split(", ")}
    assert measured[window] == pytest.approx(3, abs=0.5)


def test_the_page_names_no_patient(tmp_path, ldct):
    tags = {"SeriesDescription": "Doe", "DerivationDescription": "Doe", "AccessionNumber": "Doe"}
    ldct("compare", *pair(tmp_path / "Doe", abdomen(), 1, **tags))
    text = (tmp_path / "Doe" / "page.html").read_text().split("<script")[0]
    assert not any(word in text for word in ("Doe", "Phant", "HEADER-ID", "1999"))


def test_a_long_scan_is_thinned_to_fit_and_a_range_of_it_is_not(tmp_path, ldct, monkeypatch):
    monkeypatch.setattr(viewer, "AXIAL_BYTES", 100_000)
    monkeypatch.setattr(viewer, "CORONAL_BYTES", 100_000)
    slices = np.random.default_rng(0).normal(0, 300, (60, 64, 64))
    slices[30] = -1000  # the slice that the size is first guessed from
    scans = nifti(tmp_path / "a.nii", slices=slices), nifti(tmp_path / "b.nii", slices=slices * 0.9)
    ldct("compare", *scans, tmp_path / "all.html")
    ldct("compare", *scans, tmp_path / "part.html", "--slices", 11, 15)
    whole, part = ((tmp_path / name).read_text() for name in ("all.html", "part.html"))
    assert len(whole) < 220_000 and "one slice in" in whole
    assert all(f"Slice {number} of" in part for number in range(11, 16)) and "one slice in" not in part


def test_of_several_series_the_longest_in_both_is_shown_and_named(tmp_path, ldct):
    for number, count in ((1, 5), (2, 3), (3, 2)):
        ct_series(tmp_path / "before" / str(number), count, SeriesNumber=number)
    for count in (3, 2):
        ct_series(tmp_path / "after" / str(count), count, noise=10)
    assert ldct("compare", tmp_path / "before", tmp_path / "after", tmp_path / "page.html").startswith("Series 2 (")


def test_bad_input_gets_one_line(tmp_path, ldct):
    before, after, page = pair(tmp_path, abdomen())
    short = ct_series(tmp_path / "short", 3, slices=with_noise(abdomen(), 10, 3), **PIXELS)
    other = ct_series(tmp_path / "other", 4, slices=with_noise(chest(), 10, 4), **PIXELS)
    refusals = {
        "1 missing": (before, short, page),
        "different anatomy": (before, other, page),
        "must be a file whose name ends in .html": (before, after, tmp_path),
        "1 to 4": (before, after, page, "--slices", 3, 9),
    }
    for cause, arguments in refusals.items():
        error = ldct("compare", *arguments, fails=True)
        assert cause in error and "\n" not in error and not page.exists()
    page.write_text("mine")
    assert "exists" in ldct("compare", before, after, page, fails=True) and page.read_text() == "mine"
