"""Training transforms.

"image" is a window of slices in HU, with NaN for a missing neighbour, and "label" the full-dose centre slice. Unless
the sample is "paired", both start as routine-dose slices with "own_noise" HU of noise. "spacing" is the millimetres
between slices, rows and columns.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.transforms import MapTransform, Randomizable
from monai.utils import convert_to_tensor
from torch import Tensor
from torch.nn import functional as F

from ldct_ext.physics.lesions import ellipsoids
from ldct_ext.physics.patch_noise import blur_to, random_noise
from ldct_ext.scans.values import AIR_HU, FLOOR_HU

Sample = dict[Any, Any]
Range = tuple[float, float]
SOURCE_CUTOFF = 0.45  # cycles a pixel: the resolution that a routine scan is taken to have


class RandWindowTransform(Randomizable, MapTransform):
    """Changes a window and its label together, as plain tensors."""

    def __init__(self, keys: KeysCollection = ("image", "label")) -> None:
        MapTransform.__init__(self, keys)

    def __call__(self, data: Mapping) -> Sample:
        sample = dict(data)
        image, label = (convert_to_tensor(sample[key], track_meta=False) for key in self.keys)
        sample.update(zip(self.keys, self.change(image, label, sample), strict=True))
        return sample

    def change(self, image: Tensor, label: Tensor, sample: Sample) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def log_uniform(self, low: float, high: float) -> float:
        return float(np.exp(self.R.uniform(np.log(low), np.log(high))))

    def generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(int(self.R.randint(2**31)))


def _present(image: Tensor) -> Tensor:
    return (~image[:, 0, 0].isnan()).nonzero()[:, 0]


def _window(slices: Tensor, present: Tensor, channels: int) -> Tensor:
    if len(present) == channels:
        return slices
    return slices.new_full((channels, *slices.shape[1:]), torch.nan).index_copy_(0, present, slices)


def _central(images: Tensor, side: int) -> Tensor:
    """The central square, with air where the images are smaller."""
    rows, columns = (side - length for length in images.shape[-2:])
    return F.pad(images, [columns // 2, columns - columns // 2, rows // 2, rows - rows // 2], value=FLOOR_HU)


class RandReconstructiond(RandWindowTransform):
    """Cuts the central patch as if it had been reconstructed with other pixels, another kernel and another slice step.

    It notes the kernel's "cutoff" for `RandLowDosed`. A real pair is only cut.

    Args:
        cutoff, usual_cutoff: of the kernel, in cycles a millimetre. Half of the patches have a usual one.
        step_factor: the slices are declared this much farther apart than they are.
    """

    def __init__(
        self,
        size: int,
        pixel_mm: Range = (0.2, 1.5),
        resample_prob: float = 0.4,
        cutoff: Range = (0.15, 1.2),
        usual_cutoff: Range = (0.3, 1.2),
        step_factor: Range = (0.45, 1.3),
        keys: KeysCollection = ("image", "label"),
    ) -> None:
        super().__init__(keys)
        self.size, self.pixel_mm, self.resample_prob = size, pixel_mm, resample_prob
        self.cutoffs, self.step_factor = (cutoff, usual_cutoff), step_factor

    def change(self, image: Tensor, label: Tensor, sample: Sample) -> tuple[Tensor, Tensor]:
        present = _present(image)
        if sample["paired"]:
            return _window(_central(image[present], self.size), present, len(image)), _central(label, self.size)
        step, source_mm = float(sample["spacing"][0]), float(sample["spacing"][1:].mean())
        pixel_mm = self.log_uniform(*self.pixel_mm) if self.R.rand() < self.resample_prob else source_mm
        cutoff = min(self.log_uniform(*self.cutoffs[self.R.randint(2)]) * pixel_mm, 0.9)  # cycles a pixel
        # Anatomy is as sharp as its noise, so under a sharp kernel it stays fine, and the patient is in effect smaller.
        zoom = min(source_mm / pixel_mm, max(1, 1.3 * SOURCE_CUTOFF / cutoff))
        side = min(round(self.size / zoom), max(self.size, *label.shape[-2:]))

        slices = torch.cat([_central(image, side)[present], _central(label, side)])
        if side != self.size:
            slices = F.interpolate(slices[None], (self.size, self.size), mode="bicubic", antialias=side > self.size)[0]
        resolution = SOURCE_CUTOFF * min(side / self.size, 1)
        if cutoff < 0.8 * resolution:
            slices = blur_to(slices, resolution, cutoff)
        sample["own_noise"] *= min(1, cutoff / resolution) * min(1, self.size / side)
        step = float(np.clip(step * self.log_uniform(*self.step_factor), 0.5, 5.5))
        sample["spacing"], sample["cutoff"] = torch.tensor([step, pixel_mm, pixel_mm]), cutoff
        return _window(slices[:-1], present, len(image)), slices[-1:]


class RandThinSlicesd(RandWindowTransform):
    """Makes thin neighbours by moving the centre slice along a smooth flow, since few routine scans have their own.

    Args:
        prob, lone_prob: for a slice that has neighbours, and for one that has none. A real pair passes unchanged.
        slope: the millimetres that anatomy moves in the plane, for each millimetre across it.
    """

    def __init__(
        self,
        prob: float = 0.1,
        lone_prob: float = 0.5,
        step_mm: Range = (0.5, 2.5),
        slope: Range = (0.15, 1.5),
        keys: KeysCollection = ("image", "label"),
    ) -> None:
        super().__init__(keys)
        self.prob, self.lone_prob, self.step_mm, self.slope = prob, lone_prob, step_mm, slope

    def change(self, image: Tensor, label: Tensor, sample: Sample) -> tuple[Tensor, Tensor]:
        if sample["paired"] or self.R.rand() >= (self.prob if len(_present(image)) > 1 else self.lone_prob):
            return image, label
        step, size = self.log_uniform(*self.step_mm), label.shape[-2:]
        sample["spacing"] = torch.cat([torch.tensor([step]), sample["spacing"][1:]])
        half_side_mm = sample["spacing"][1:].mean() * max(size) / 2
        knots = torch.randn(2, 2, 6, 6, generator=self.generator()) * self.log_uniform(*self.slope) / half_side_mm
        slope, bend = F.interpolate(knots, size, mode="bilinear", align_corners=True).permute(0, 2, 3, 1)
        z = step * (torch.arange(len(image)) - len(image) // 2).view(-1, 1, 1, 1)
        grid = F.affine_grid(torch.eye(2, 3)[None], [1, 1, *size], False) + z * slope + z**2 * bend / 10
        return F.grid_sample(label.expand(len(image), 1, *size), grid, "bilinear", "reflection", False)[:, 0], label


class RandDropNeighboursd(RandWindowTransform):
    """Hides all neighbours, or a side's outer ones, so that lone slices and the ends of a stack are trained too."""

    def __init__(self, both: float = 0.1, each: float = 0.08, keys: KeysCollection = ("image", "label")) -> None:
        super().__init__(keys)
        self.both, self.each = both, each

    def change(self, image: Tensor, label: Tensor, sample: Sample) -> tuple[Tensor, Tensor]:
        reach, lone = len(image) // 2, self.R.rand() < self.both
        before, after = (reach if lone else self.R.randint(reach + 1) * (self.R.rand() < self.each) for _ in range(2))
        if before or after:
            image = image.clone()
            image[:before], image[len(image) - after :] = torch.nan, torch.nan
        return image, label


class RandLesiond(RandWindowTransform):
    """Adds an ellipsoid to both doses. Some lie in the centre slice alone, so that neighbours cannot outvote one."""

    def __init__(
        self,
        prob: float = 0.5,
        diameter_mm: Sequence[float] = (2, 16),
        contrast_hu: Sequence[float] = (10, 150),
        bright_share: float = 0.5,
        flat_share: float = 0.3,
        keys: KeysCollection = ("image", "label"),
    ) -> None:
        super().__init__(keys)
        self.prob, self.diameter_mm, self.contrast_hu = prob, diameter_mm, contrast_hu
        self.bright_share, self.flat_share = bright_share, flat_share

    def change(self, image: Tensor, label: Tensor, sample: Sample) -> tuple[Tensor, Tensor]:
        if self.R.rand() >= self.prob:
            return image, label
        diameter = torch.tensor([[self.log_uniform(*self.diameter_mm)]])
        flat = torch.tensor([[bool(self.R.rand() < self.flat_share)]])
        contrast = self.log_uniform(*self.contrast_hu) * (1 if self.R.rand() < self.bright_share else -1)
        lesion = contrast * ellipsoids(diameter, flat, sample["spacing"][None], image.shape, self.generator())[0, 0]
        return image + lesion, label + lesion[len(lesion) // 2]


class RandLowDosed(RandWindowTransform):
    """Adds CT noise of a random size, kernel, streakiness and overlap between slices. A real pair passes unchanged.

    Args:
        noise_hu, usual_hu: the noise's size. Half of the patches have a usual one, which is less under a smooth kernel.
        label_share: of the image's noise variance is in the label too. By photon count a full-dose scan holds a quarter
            of a quarter-dose scan's, and real pairs show less.
        quiet_hu: of noise under this, the label holds less in proportion. Such a scan is at full dose already.
        over_own: the added noise is at least this many times the scan's own.
    """

    def __init__(
        self,
        noise_hu: Range = (2, 120),
        usual_hu: Range = (12, 70),
        label_share: float = 0.19,
        keys: KeysCollection = ("image", "label"),
        quiet_hu: float = 0,
        over_own: float = 2,
    ) -> None:
        super().__init__(keys)
        self.noise_hu, self.usual_hu, self.label_share = noise_hu, usual_hu, label_share
        self.quiet_hu, self.over_own = quiet_hu, over_own

    def change(self, image: Tensor, label: Tensor, sample: Sample) -> tuple[Tensor, Tensor]:
        if sample["paired"]:
            return image, label
        pixel_mm, present = float(sample["spacing"][1:].mean()), _present(image)
        cutoff = sample.get("cutoff") or self.log_uniform(0.21, 0.85)
        added = self.log_uniform(*self.noise_hu)
        if self.R.rand() < 0.5:
            added = self.log_uniform(*self.usual_hu) * min(1, cutoff / pixel_mm / 0.55)

        # The scan's own noise counts as anatomy, so it must stay well under the added noise. A quiet patch is made by
        # lowering the anatomy's contrast, and that noise with it.
        slices, own = image[present], sample["own_noise"]
        if added < self.over_own * own:
            mean, contrast = label.mean(), added / (self.over_own * own)
            slices, label, own = mean.lerp(slices, contrast), mean.lerp(label, contrast), contrast * own
        noise = added * random_noise(slices.shape, cutoff, self.R, self.generator())
        wanted = self.label_share * added / max(added, self.quiet_hu)
        share = max(0.0, wanted - (1 - wanted) * (own / added) ** 2)
        label = label + share * noise[present.tolist().index(len(image) // 2)]
        floor = self.R.choice([FLOOR_HU, AIR_HU, -np.inf], p=[0.6, 0.1, 0.3])  # where the scanner clips
        return _window((slices + noise).round_().clamp_(min=floor), present, len(image)), label.clamp_(min=floor)


class RandFieldEdged(RandWindowTransform):
    """Cuts the patch with the edge of a field of view, so that real padding leaves no ring."""

    def __init__(self, prob: float = 0.1, keys: KeysCollection = ("image", "label")) -> None:
        super().__init__(keys)
        self.prob = prob

    def change(self, image: Tensor, label: Tensor, sample: Sample) -> tuple[Tensor, Tensor]:
        if self.R.rand() >= self.prob:
            return image, label
        y, x = (torch.linspace(-1, 1, length) for length in label.shape[-2:])
        angle, radius = self.R.uniform(0, 2 * np.pi), self.log_uniform(2, 10)
        distance = radius - self.R.uniform(0.2, 0.9)
        outside = torch.hypot(y[:, None] - distance * np.sin(angle), x - distance * np.cos(angle)) > radius
        fill = self.R.choice([FLOOR_HU, AIR_HU, 0], p=[0.7, 0.15, 0.15])
        return image.masked_fill(outside & ~image.isnan(), fill), label.masked_fill(outside, fill)
