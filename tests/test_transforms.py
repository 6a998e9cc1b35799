"""The denoiser as a module, as a MONAI transform and on MONAI's images."""

from itertools import permutations

import nibabel
import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from monai.transforms import Compose, LoadImage, LoadImaged, Orientation, Orientationd, ScaleIntensityRanged, Spacing
from samples import SPACING, ct_image, nifti, noisy, save

import ldct_ext
from ldct_ext.bundle import NAMES

SLICES = np.array([noisy(seed)[4:60, 10:50] for seed in range(4)])
MILLIMETRES = 2, SPACING, SPACING
# Every order of the axes, each with other directions.
ORIENTATIONS = [
    "".join(pair[n >> i & 1] for i, pair in enumerate(axes)) for n, axes in enumerate(permutations(["LR", "PA", "SI"]))
]


@pytest.fixture(scope="module", params=NAMES)
def denoise(request):
    return ldct_ext.Denoise(request.param)


@pytest.fixture
def volume(tmp_path):
    return nifti(tmp_path / "scan.nii.gz", slices=SLICES)


def test_the_module_gives_what_denoise_array_gives(denoise):
    module = denoise.denoiser
    result = module(torch.tensor(SLICES), MILLIMETRES)
    assert isinstance(module, torch.nn.Module) and (result - torch.tensor(SLICES)).abs().max() > 10
    assert np.array_equal(result, ldct_ext.denoise_array(SLICES, MILLIMETRES, module.name))


@pytest.mark.parametrize("axes", ORIENTATIONS)
def test_axial_planes_are_denoised_in_any_axis_order(denoise, volume, axes):
    pipeline = Compose([LoadImage(ensure_channel_first=True), Orientation(axes), denoise, Orientation("LPS")])
    result = pipeline(volume)
    assert np.allclose(result[0].numpy().T, denoise.denoiser(torch.tensor(SLICES), MILLIMETRES), atol=0.01)
    assert np.allclose(result.affine, nibabel.load(volume).affine)


def test_the_dictionary_form_changes_its_keys_alone_and_can_be_inverted_through(volume):
    before = [LoadImaged(["image", "label"], ensure_channel_first=True), Orientationd("image", "SAR")]
    pipeline = Compose([*before, ldct_ext.Denoised("image", "cecdm", strength=0.5)])
    result = pipeline.inverse(pipeline({"image": volume, "label": volume}))
    assert np.array_equal(result["label"][0].numpy().T, SLICES)
    assert np.allclose(
        result["image"][0].numpy().T, ldct_ext.denoise_array(SLICES, MILLIMETRES, "cecdm", strength=0.5), atol=0.01
    )


def test_denoise_array_follows_a_loaded_images_affine_and_the_module_refuses_it(denoise, volume):
    image, name = LoadImage()(volume), denoise.denoiser.name
    wanted = ldct_ext.denoise_array(SLICES, MILLIMETRES, name)
    assert np.allclose(ldct_ext.denoise_array(image, bundle=name).T, wanted, atol=0.01)
    assert np.allclose(ldct_ext.denoise_array(image, (SPACING, SPACING, 2), name).T, wanted, atol=0.01)
    with pytest.raises(ldct_ext.InputError, match=r"ldct_ext\.Denoise"):
        denoise.denoiser(image, MILLIMETRES)


def test_a_spacing_that_contradicts_the_affine_is_refused(volume):
    with pytest.raises(ldct_ext.InputError, match="affine"):
        ldct_ext.denoise_array(LoadImage()(volume), (0.3, 0.3, 5))


@pytest.mark.parametrize("channel_first", [False, True])
@pytest.mark.parametrize("name", ["slice.dcm", "slice.nii"])
def test_a_single_slice(denoise, tmp_path, name, channel_first):
    if name.endswith("dcm"):
        save(ct_image(SLICES[0], PixelSpacing=[0.6, 0.9]), tmp_path / name)
    else:
        nibabel.Nifti1Image(SLICES[0].T, np.diag([-0.9, -0.6, 1, 1])).to_filename(tmp_path / name)
    image = LoadImage(reader="PydicomReader" if name.endswith("dcm") else None, ensure_channel_first=channel_first)(
        tmp_path / name
    )
    result = denoise(image)
    assert result.shape == image.shape
    assert np.allclose(result.numpy().squeeze().T, denoise.denoiser(torch.tensor(SLICES[0]), (0.6, 0.9)), atol=0.01)


def test_a_pending_resampling_is_done_first(denoise, volume):
    steps = [LoadImage(ensure_channel_first=True), Spacing((1.1, 1.1, 2)), denoise]
    assert torch.allclose(Compose(steps, lazy=True)(volume), Compose(steps)(volume), atol=0.5)


def test_an_image_that_is_scaled_or_has_no_geometry_is_refused(denoise, volume):
    scaled = Compose([LoadImaged("image"), ScaleIntensityRanged("image", -1024, 3072, 0, 1)])({"image": volume})
    with pytest.raises(ldct_ext.InputError, match="Hounsfield"):
        denoise(scaled["image"])
    for image in (torch.tensor(SLICES), MetaTensor(SLICES)):
        with pytest.raises(ldct_ext.InputError, match="affine"):
            denoise(image)
