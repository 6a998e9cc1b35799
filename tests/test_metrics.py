"""Each metric against an independent implementation."""

import sys
from unittest.mock import MagicMock, patch

import numpy as np
import pytest
import torch
from monai.metrics import PSNRMetric, SSIMMetric
from samples import noisy
from scipy import ndimage, stats
from skimage import metrics as skimage_metrics

from ldct_ext.evaluation.metrics import scorer
from ldct_ext.evaluation.protocols import FIXED, to_unit
from ldct_ext.evaluation.tables import interval

# piq imports torchvision for metrics that are not used here.
with patch.dict(sys.modules, dict.fromkeys(("torchvision", "torchvision.models"), MagicMock())):
    import piq


def oracles(image, reference):
    x, y = (torch.from_numpy(each)[None, None] for each in (image, reference))
    return {
        "psnr": skimage_metrics.peak_signal_noise_ratio(reference, image, data_range=1),
        "ssim": skimage_metrics.structural_similarity(
            image, reference, data_range=1, gaussian_weights=True, use_sample_covariance=False
        ),
        "rmse": np.sqrt(skimage_metrics.mean_squared_error(image, reference)),
        "gmsd": float(piq.gmsd(x, y)),
        "fsim": float(piq.fsim(x, y, chromatic=False)),
        "vif": float(piq.vif_p(x, y)),
    }


@pytest.mark.parametrize("protocol", FIXED)
@pytest.mark.parametrize(("shape", "blur"), [((512, 512), 0), ((128, 128), 1.5), ((101, 75), 0)])
def test_agreement(protocol, shape, blur):
    image, reference = (noisy(*seed_and_noise, shape[0])[:, : shape[1]] for seed_and_noise in ((0, 40), (1, 10)))
    pair = to_unit(ndimage.gaussian_filter(image, blur), FIXED[protocol]), to_unit(reference, FIXED[protocol])
    assert scorer(pair[1])(pair[0]) == pytest.approx(oracles(*pair), abs=1e-3)


def test_psnr_and_ssim_are_monais():
    image, reference = (to_unit(noisy(seed, 30), FIXED["redcnn"]) for seed in (0, 1))
    scores, pair = scorer(reference)(image), [torch.from_numpy(each)[None, None] for each in (image, reference)]
    wanted = [float(metric(*pair)) for metric in (PSNRMetric(1), SSIMMetric(2))]
    assert [scores["psnr"], scores["ssim"]] == pytest.approx(wanted, abs=1e-3)
    assert scorer(reference)(reference)["psnr"] == pytest.approx(100)


def test_intervals_are_t_intervals_over_patients():
    means = np.array([1.0, 2.5, 2.0, 4.0])
    wanted = stats.ttest_1samp(means, 0).confidence_interval().high - means.mean()
    assert interval(means.repeat(50), np.arange(4).repeat(50)) == pytest.approx(wanted)
