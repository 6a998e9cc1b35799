"""MONAI transforms, by the short names that configs use."""

from ldct_ext.transforms.augmentation import (
    RandDropNeighboursd,
    RandFieldEdged,
    RandLesiond,
    RandLowDosed,
    RandReconstructiond,
    RandThinSlicesd,
)
from ldct_ext.transforms.padding import InRanged, KeepUnmeasuredd, MirrorPaddingd

__all__ = [
    "InRanged",
    "KeepUnmeasuredd",
    "MirrorPaddingd",
    "RandDropNeighboursd",
    "RandFieldEdged",
    "RandLesiond",
    "RandLowDosed",
    "RandReconstructiond",
    "RandThinSlicesd",
]
