"""Scans, data sets and runs that the tests make for themselves."""

import json
import sys
from functools import cache

import nibabel
import numpy as np
import pydicom
import torch
from monai.bundle import ConfigWorkflow
from pydicom import Dataset, uid

from ldct_ext.bundle import find_bundle
from ldct_ext.bundle.loading import plain_errors
from ldct_ext.physics.phantom import body_phantom, scanned

SIZE, SPACING = 64, 0.8
TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
]
TINY_TRAINING = {"iterations": 2, "batch_size": 2, "patch_size": 32, "val_slices": 1, "workers": 0, "mlflow": False}


@cache
def noisy(seed=0, noise=25, size=SIZE):
    image = scanned(body_phantom(size), 380 / size, noise, seed).round()
    image.flags.writeable = False
    return image


def ct_image(hu, z=0.0, slope=1.0, intercept=-1024.0, dtype="int16", **tags):
    image = Dataset()
    image.SOPClassUID, image.Modality = uid.CTImageStorage, "CT"
    image.SpecificCharacterSet, image.PatientName, image.PatientID = "ISO_IR 100", "Phantöm^Made", "HEADER-ID"
    image.StudyInstanceUID, image.SeriesInstanceUID, image.FrameOfReferenceUID = "1.2.3", "1.2.3.4", "1.2.3.5"
    image.StudyDate, image.SeriesNumber, image.InstanceNumber = "19991231", 2, 1
    image.ImageType = ["ORIGINAL", "PRIMARY", "AXIAL"]
    image.ImagePositionPatient, image.ImageOrientationPatient = [-25, -25, z], [1, 0, 0, 0, 1, 0]
    image.PixelSpacing, image.SliceThickness = [SPACING, SPACING], 3
    image.RescaleSlope, image.RescaleIntercept = slope, intercept
    stored = ((hu - intercept) / slope).round().astype(dtype)
    image.set_pixel_data(stored, "MONOCHROME2", 8 * stored.itemsize)
    for keyword, value in tags.items():
        image.pop(keyword, None) if value is None else setattr(image, keyword, value)
    return image


def save(image, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save_as(path, enforce_file_format=True)
    return path


def ct_series(folder, count=3, noise=25, positions=None, slices=None, suffix=".dcm", **tags):
    """File names run against position, so that nothing can lean on them."""
    tags.setdefault("SeriesInstanceUID", uid.generate_uid())
    positions = [2.0 * n for n in range(count)] if positions is None else positions
    for n, z in enumerate(positions):
        hu = noisy(n, noise) if slices is None else slices[n]
        save(ct_image(hu, z, **tags), folder / f"{len(positions) - n:03d}{suffix}")
    return folder


def item(**tags):
    dataset = Dataset()
    dataset.update(tags)
    return [dataset]


def enhanced_ct(slices, positions, unit="HU"):
    """Rescale and geometry are in the functional groups alone."""
    moved = ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing", "SliceThickness")
    image = ct_image(np.array(slices), SOPClassUID=uid.EnhancedCTImageStorage, **dict.fromkeys(moved))
    del image.RescaleSlope, image.RescaleIntercept
    image.SharedFunctionalGroupsSequence = item(
        PixelMeasuresSequence=item(PixelSpacing=[SPACING, SPACING], SliceThickness=3),
        PlaneOrientationSequence=item(ImageOrientationPatient=[1, 0, 0, 0, 1, 0]),
        PixelValueTransformationSequence=item(RescaleSlope=1, RescaleIntercept=-1024, RescaleType=unit),
        CTImageFrameTypeSequence=item(FrameType=["ORIGINAL", "PRIMARY", "VOLUME", "NONE"]),
    )
    image.PerFrameFunctionalGroupsSequence = [
        item(PlanePositionSequence=item(ImagePositionPatient=[-25, -25, z]))[0] for z in positions
    ]
    return image


def nifti(path, count=3, noise=25, slices=None):
    """The same geometry as ct_series."""
    slices = np.array([noisy(n, noise) for n in range(count)] if slices is None else slices)
    affine = np.array([[-SPACING, 0, 0, 25], [0, -SPACING, 0, 25], [0, 0, 2, 0], [0, 0, 0, 1]])
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.Nifti1Image(slices.T.astype(np.float32), affine).to_filename(path)
    return path


def pairs(root, patients=("A", "B"), low="low", full="full", **tags):
    for patient in patients:
        ct_series(root / patient / low, noise=40, **tags)
        ct_series(root / patient / full, noise=10, **tags)
    return root


def images_in(folder):
    images = [pydicom.dcmread(path) for path in sorted(folder.rglob("*.dcm"))]
    return sorted(images, key=lambda image: image.get("ImagePositionPatient", [0])[-1])


def hu_in(folder):
    return np.array([i.pixel_array * float(i.RescaleSlope) + float(i.RescaleIntercept) for i in images_in(folder)])


def write_json(path, content):
    path.write_text(json.dumps(content))
    return path


def run_config(bundle, run_id, *configs, **settings):
    root = find_bundle(bundle)
    settings = {key: str(value) if hasattr(value, "parts") else value for key, value in settings.items()}
    files = [str(root / "configs" / f"{name}.json") for name in configs]
    workflow = ConfigWorkflow(files, logging_file=False, run_id=run_id, **{"bundle_root": str(root)} | settings)
    workflow.initialize()
    with plain_errors():
        workflow.run()
    return workflow


def train(bundle, data, output, *overlays, **settings):
    settings = TINY_TRAINING | settings
    return run_config(bundle, "training", "train", *overlays, dataset_dir=data, output_dir=output, **settings)


def last_checkpoint(folder):
    return torch.load(folder / "models" / "last.pt", map_location="cpu", weights_only=True)


def training_command(bundle, data, output, *overlays, **settings):
    """The arguments to Python, in the model zoo's form: with no id."""
    files = [str(find_bundle(bundle) / "configs" / f"{name}.json") for name in ("train", *overlays)]
    settings = TINY_TRAINING | {"config_file": files, "dataset_dir": data, "output_dir": output} | settings
    return ["-m", "monai.bundle", "run", *(f"--{name}={value}" for name, value in settings.items())]
