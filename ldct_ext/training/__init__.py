"""What the bundles' training configs add to MONAI's engines."""

from ldct_ext.training.averaging import WeightAverage
from ldct_ext.training.guarding import ContrastLoss, GuardFolder, GuardInferer, negative_loss
from ldct_ext.training.optimizer import LinearDecay, Muon
from ldct_ext.training.run import Checkpoints, RunFolder, train
from ldct_ext.training.tracking import TrainingTracker
from ldct_ext.training.validation import psnr_gain

__all__ = [
    "Checkpoints",
    "ContrastLoss",
    "GuardFolder",
    "GuardInferer",
    "LinearDecay",
    "Muon",
    "RunFolder",
    "TrainingTracker",
    "WeightAverage",
    "negative_loss",
    "psnr_gain",
    "train",
]
