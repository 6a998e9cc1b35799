"""The shipped weights, through the Python calls."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import onnx
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from samples import SPACING, ct_series, hu_in, noisy, run_config
from scipy import ndimage

import ldct_ext
from ldct_ext.bundle import NAMES, load_denoiser
from ldct_ext.bundle.recordings import quickest_denoiser
from ldct_ext.bundle.writing import copy_bundle
from ldct_ext.denoiser.runtime import RecordedDenoiser
from ldct_ext.diffusion.solvers import SOLVERS
from ldct_ext.physics.phantom import FIELD_MM, body_phantom, scanned
from ldct_ext.scans.stack import array_stack

MM = FIELD_MM / 512
LIVER = body_phantom(512)[160:288, 110:238]
each_bundle = pytest.mark.parametrize("bundle", NAMES)


def low_dose(clean, count=3, noise=25):
    return np.array([scanned(clean, MM, noise, seed) for seed in range(count)])


@each_bundle
@pytest.mark.parametrize("spacing", [(2, MM, MM), MM], ids=["stack", "lone slices"])
def test_noise_falls_and_ct_numbers_stay(bundle, spacing):
    low = low_dose(LIVER)
    result = ldct_ext.denoise_array(low, spacing, bundle)
    assert np.all((result - LIVER).std((1, 2)) < 0.6 * (low - LIVER).std((1, 2)))
    assert abs((result - low)[:, LIVER > 100].mean()) < 0.5


@each_bundle
@pytest.mark.parametrize(
    ("diameter", "contrast", "floor"), [(4, -40, 0.68), (6, 20, 0.78), (10, -20, 0.88), (12, -20, 0.9)]
)
def test_a_lesion_in_one_slice_alone_survives(bundle, diameter, contrast, floor):
    rows, columns = (np.indices((448, 448)) % 32 - 16) * MM  # many, since what each keeps depends on its noise
    inside = np.hypot(rows, columns) < diameter / 2
    plain = low_dose(np.full((448, 448), 90, dtype=np.float32))
    plain[:, 0, 0] = -1000
    marked = plain.copy()
    marked[1] += ndimage.gaussian_filter(inside * float(contrast), 0.8)
    with_lesion, without = (ldct_ext.denoise_array(hu, (2, MM, MM), bundle) for hu in (marked, plain))
    assert floor < (with_lesion - without)[1, inside].mean() / (marked - plain)[1, inside].mean() < 1.05


@each_bundle
def test_a_clean_image_is_left_nearly_alone(bundle):
    assert np.sqrt(np.mean((ldct_ext.denoise_array(LIVER, MM, bundle) - LIVER) ** 2)) < 2


@pytest.mark.parametrize("start", [25, 1000])
@pytest.mark.parametrize("sampler", SOLVERS)
def test_every_solver_denoises_in_both_regimes(sampler, start):
    (low,) = low_dose(LIVER, 1)
    result = ldct_ext.denoise_array(low, MM, raw=True, sampler=sampler, start=start, steps=25)
    assert 20 * np.log10((low - LIVER).std() / (result - LIVER).std()) > 3


@pytest.mark.parametrize("settings", [{}, {"sampler": "ddpm", "steps": 3}, {"bundle": "cecdm"}], ids=str)
@pytest.mark.parametrize("size", [64, 200])
def test_on_a_cpu_the_batch_size_changes_no_pixel(settings, size):
    hu = [noisy(n, size=size) for n in range(5)]
    one, *others = (ldct_ext.denoise_array(hu, (2, 1, 1), batch_size=n, device="cpu", **settings) for n in (1, 2, 5))
    assert all(np.array_equal(one, other) for other in others)


@each_bundle
def test_any_matrix_size(bundle):
    denoiser = load_denoiser(bundle)

    @given(st.integers(1, 70), st.integers(1, 70))
    def check(rows, columns):
        (result,) = denoiser.stream(array_stack(LIVER[None, :rows, :columns], (MM, MM)))
        assert result.shape == (rows, columns) and np.isfinite(result).all()

    check()


def test_strength_runs_from_the_input_to_the_full_effect():
    (low,) = low_dose(LIVER, 1).astype(np.float32)
    none, half, full = (ldct_ext.denoise_array(low, MM, strength=s) for s in (0, 0.5, 1))
    assert np.array_equal(none, low)
    assert np.allclose(half, (none + full) / 2, atol=1e-3) and not np.allclose(none, full, atol=1)


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"start": 10, "steps": 11}, "choose from 1 to 10"),
        ({"start": 1001}, "from 1 to 1000"),
        ({"steps": 0}, "choose from 1"),
        ({"sampler": "euler"}, "choose from ddpm"),
        ({"bundle": "cecdm", "steps": 11}, "choose from 1 to 10"),
        ({"bundle": "cecdm", "start": 5}, "no setting 'start'"),
        ({"bundle": "nowhere"}, "give ldct_ddpm, cecdm"),
        ({"strength": float("nan")}, "from 0"),
        ({"stregth": 0.5}, "no setting 'stregth'"),
        ({"device": "gpu"}, "try cpu"),
        ({"spacing": 0}, "positive millimetres"),
    ],
)
def test_impossible_settings_are_refused_with_the_remedy(settings, remedy):
    with pytest.raises(ldct_ext.InputError, match=remedy):
        ldct_ext.denoise_array(noisy(), **{"spacing": 1} | settings)


@each_bundle
def test_the_bundles_own_inference_gives_the_same_pixels(tmp_path, bundle):
    source = ct_series(tmp_path / "in")
    run_config(bundle, "inference", "inference", dataset_dir=source, output_dir=tmp_path / "out")
    wanted = ldct_ext.denoise_array(hu_in(source), (2, SPACING, SPACING), bundle).round()
    assert np.array_equal(hu_in(tmp_path / "out"), wanted)


def test_demo(tmp_path, ldct):
    gain = ldct("demo", tmp_path / "demo.png").split("a gain of ")[1].split()[0]
    assert float(gain) > 3 and (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")


def contrast_kept(background, diameter, contrast, noise):
    rows, columns = (np.indices((128, 128)) % 32 - 16) * MM
    inside = np.hypot(rows, columns) < diameter / 2
    lesions = ndimage.gaussian_filter(inside * float(contrast), 0.8)
    plain = low_dose(np.zeros((128, 128), np.float32), noise=noise) + background
    plain[:, 0, 0] = -1000
    with_lesions, without = (ldct_ext.denoise_array(hu, MM) for hu in (plain + lesions, plain))
    return (with_lesions - without)[:, inside].mean() / lesions[inside].mean()


@pytest.mark.parametrize(
    ("background", "diameter", "contrast", "noise"),
    [(35, 5, -8, 3), (-850, 3, 800, 45), (-850, 5, 200, 45), (50, 2, 400, 45)],
    ids=["brain", "solid nodule", "ground glass", "calcification"],
)
def test_findings_keep_their_contrast(background, diameter, contrast, noise):
    assert 0.9 < contrast_kept(background, diameter, contrast, noise) < 1.05


@each_bundle
@pytest.mark.parametrize(
    ("noise", "pixel_mm", "cutoff"), [(3, 0.5, 0.25), (12, 0.7, 0.18), (25, 0.25, 0.13), (90, 1.3, 0.6)]
)
def test_quiet_smooth_fine_and_coarse_scans_are_all_denoised(bundle, noise, pixel_mm, cutoff):
    low = scanned(np.zeros((128, 128), np.float32), pixel_mm, noise, cutoff=cutoff) + 35
    low[0, 0] = -1000
    assert ldct_ext.denoise_array(low, pixel_mm, bundle)[24:-24, 24:-24].std() < 0.8 * low[24:-24, 24:-24].std()


@each_bundle
def test_thin_neighbours_lower_the_error_and_distant_ones_are_not_used(bundle):
    low = low_dose(LIVER, 7)
    thin, far, lone = (ldct_ext.denoise_array(low, spacing, bundle)[3] for spacing in ((1, MM, MM), (8, MM, MM), MM))
    assert (thin - LIVER).std() < 0.99 * (lone - LIVER).std() and np.array_equal(far, lone)
    thin, lone = (ldct_ext.denoise_array(low, spacing, bundle, raw=True)[3] for spacing in ((1, MM, MM), MM))
    assert (thin - LIVER).std() < 0.95 * (lone - LIVER).std()


@each_bundle
@pytest.mark.parametrize("fill", [-3024, -1024, -1000, 0, 30000])
def test_padding_stays_and_leaves_no_ring(bundle, fill):
    radius = np.hypot(*(np.indices((128, 128)) - 63.5))
    low = low_dose(np.full((128, 128), 40, np.float32)).astype(np.float32)
    low[:, 60:68, 60:68], low[:, radius > 60] = -100, fill
    change = ldct_ext.denoise_array(low, (2, MM, MM), bundle) - low
    assert not change[:, radius > 60].any() and abs(change[:, (radius > 58) & (radius <= 60)].mean()) < 3


def test_air_that_the_scanner_clipped_stays_air():
    low = np.maximum(scanned(body_phantom(256), 1.5, 12) - 8, -1000)
    low[:3, :3], air = -1000, body_phantom(256) < -999
    change = (ldct_ext.denoise_array(low, 1.5) - low)[air]
    assert abs(change.mean()) < 1 and change.max() < 40


@each_bundle
def test_no_part_of_the_network_is_dead_or_near_the_end_of_float16(bundle):
    denoiser, peaks = load_denoiser(bundle, device="cpu"), []
    hu = torch.from_numpy(np.array([noisy(n, 40, 128) for n in range(7)], np.float32))
    wanted = denoiser(hu, (1, 1, 1))[3]
    for name, layer in denoiser.network.named_modules():
        if isinstance(layer, torch.nn.Conv2d | torch.nn.ConvTranspose2d):
            with layer.register_forward_hook(lambda _, __, output: peaks.append(output.abs().max()) or 0 * output):
                assert (denoiser.one_slice(array_stack(hu.numpy(), (1, 1, 1)), 3) - wanted.numpy()).std() > 1e-4, name
    assert max(peaks) < 2000


def test_pytorchs_thread_count_is_left_as_it_was():
    cores = torch.get_num_threads()
    load_denoiser(device="cpu")(torch.tensor(noisy()), 1)
    with ThreadPoolExecutor(1) as new_thread:
        assert torch.get_num_threads() == new_thread.submit(torch.get_num_threads).result() == cores


def test_a_hook_on_the_backbone_is_run():
    denoiser, hu = load_denoiser(device="cpu"), torch.tensor(noisy())
    denoiser.network.backbone.register_forward_hook(lambda _, __, residuals: 0 * residuals)
    assert torch.allclose(denoiser(hu, 1), hu, atol=0.01)


@each_bundle
def test_a_recording_gives_the_modules_pixels(bundle):
    recording, module = quickest_denoiser(bundle, device="cpu"), load_denoiser(bundle, device="cpu")
    assert isinstance(recording, RecordedDenoiser) and recording.description == module.description

    @given(st.integers(1, 5), st.integers(1, 128), st.integers(1, 128), st.floats(0.5, 8), st.floats(0.2, 1.5))
    @example(3, 256, 320, 2, 0.7)  # a large matrix has a graph of its own, with no padding or with some
    @example(3, 301, 256, 2, 0.7)
    def check(slices, rows, columns, step, pixel_mm):
        size = max(rows, columns, 128)
        stack = array_stack(
            np.array([noisy(n, size=size)[:rows, :columns] for n in range(slices)]), (step, pixel_mm, pixel_mm)
        )
        assert np.allclose(list(recording.stream(stack)), list(module.stream(stack)), atol=0.02)

    check()


@each_bundle
def test_a_recording_is_standard_onnx_that_an_older_runtime_opens(bundle):
    model = onnx.load_from_string(quickest_denoiser(bundle, device="cpu").restore)
    onnx.checker.check_model(model)
    assert [(each.domain, each.version) for each in model.opset_import] == [("", 17)] and model.ir_version <= 10


def test_a_recording_follows_its_bundle_and_survives_a_damaged_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    copy_bundle("ldct_ddpm", bundle := tmp_path / "bundle")
    stack = array_stack(noisy()[None], (1, 1))
    record = partial(quickest_denoiser, bundle, device="cpu", raw=True)
    (first,) = record().stream(stack)
    (kept,) = (tmp_path / "cache/ldct").iterdir()
    kept.write_bytes(kept.read_bytes()[:1000])
    assert np.array_equal(*record().stream(stack), first)
    weights = torch.load(bundle / "models/model.pt")
    torch.save(weights | {"backbone.head.weight": 0 * weights["backbone.head.weight"]}, bundle / "models/model.pt")
    assert not np.allclose(*record().stream(stack), first, atol=1)


ON_CPU = ("--device", "cpu")


def without_pytorch(*arguments):
    program = "import sys; from ldct_ext.apps.cli import main; main(sys.argv[1:]); assert 'torch' not in sys.modules"
    return subprocess.run([sys.executable, "-c", program, *arguments]).returncode == 0


@each_bundle
def test_a_first_run_of_a_shipped_bundle_needs_no_pytorch(bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty"))
    started = without_pytorch("denoise", ct_series(tmp_path / "in"), tmp_path / "out", "--bundle", bundle, *ON_CPU)
    assert started, "the shipped recordings are out of date: run `make recordings`"


def test_nor_does_a_second_run_on_other_settings(tmp_path):
    source = ct_series(tmp_path / "in")
    ldct_ext.denoise(source, tmp_path / "first", device="cpu", strength=0.7)
    assert without_pytorch("denoise", source, tmp_path / "second", "--strength", "0.7", *ON_CPU)
    assert np.array_equal(hu_in(tmp_path / "first"), hu_in(tmp_path / "second"))


def test_a_bundle_with_a_part_that_a_recording_would_not_follow_runs_in_pytorch(tmp_path):
    copy_bundle("ldct_ddpm", tmp_path / "bundle")
    path = tmp_path / "bundle/configs/inference.json"
    path.write_text(path.read_text().replace("ldct_ext.transforms.InRanged", "Identityd"))
    assert not isinstance(quickest_denoiser(tmp_path / "bundle", device="cpu"), RecordedDenoiser)


def test_nor_do_simulation_and_evaluation(tmp_path):
    for dose in ("low", "full"):
        ct_series(tmp_path / "pair" / dose, noise={"low": 25, "full": 10}[dose])
    assert without_pytorch("simulate", tmp_path / "pair/full", tmp_path / "lowered", "--dose", "0.5")
    assert without_pytorch(
        "evaluate", tmp_path / "pair/low", "--reference", tmp_path / "pair", "--output", tmp_path / "e"
    )
