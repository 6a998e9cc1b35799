"""Schedules, models, samplers and training objectives. Images are float32 in HU throughout."""

from ldct_ext.diffusion.astn import ASTInferer, NoisingInferer
from ldct_ext.diffusion.cold import ColdInferer, TwoStageInferer
from ldct_ext.diffusion.losses import CompoundLoss, LogMSELoss
from ldct_ext.diffusion.models import ColdRestorer, NoisePredictor, Regressor, ResidualDenoiser

__all__ = [
    "ASTInferer",
    "ColdInferer",
    "ColdRestorer",
    "CompoundLoss",
    "LogMSELoss",
    "NoisePredictor",
    "NoisingInferer",
    "Regressor",
    "ResidualDenoiser",
    "TwoStageInferer",
]
