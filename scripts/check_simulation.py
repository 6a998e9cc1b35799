"""Compare simulated with real low-dose noise, as differences from the full-dose slice in fat and soft tissue."""

import argparse
from pathlib import Path

import numpy as np
from scipy import ndimage

from ldct_ext.data.layouts import find_cases
from ldct_ext.evaluation.tables import markdown
from ldct_ext.physics.simulation import DoseSimulator
from ldct_ext.qa.simulated import REGION, regions
from ldct_ext.scans.dicom.series import grouped


def tissue_noise(low: np.ndarray, full: np.ndarray) -> list[np.ndarray]:
    smooth, step = ndimage.uniform_filter(full, 5), REGION // 2
    inside = ndimage.minimum_filter((smooth > -150) & (smooth < 250), REGION + 1, mode="constant")
    return list(regions([low - full], np.argwhere(inside[::step, ::step]) * step))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=Path)
    parser.add_argument("--dose", type=float, default=0.25)
    options = parser.parse_args()
    cycles, rows = np.fft.fftfreq(REGION), []
    for cases in grouped(find_cases(options.pairs), lambda case: case.kernel):
        simulated = [DoseSimulator(options.dose).lowered(case.full) for case in cases]
        for name, stacks in {"real": [case.low for case in cases if case.low], "simulated": simulated}.items():
            pairs = (pair for low, case in zip(stacks, cases, strict=True) for pair in zip(low, case.full, strict=True))
            noise = np.array([region for pair in pairs for region in tissue_noise(*pair)])
            power = (np.abs(np.fft.fft2(noise)) ** 2).mean(0)
            frequency = np.average(np.hypot(cycles[:, None], cycles), weights=power)
            rows.append({"kernel": cases[0].kernel, "noise": name, "HU": noise.std(), "cycles a pixel": frequency})
    print(markdown(rows, {"kernel": "", "noise": "", "HU": ".1f", "cycles a pixel": ".3f"}))


if __name__ == "__main__":
    main()
