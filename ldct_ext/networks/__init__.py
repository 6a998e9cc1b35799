"""One U-Net, its optional parts, and the RED-CNN baseline."""

from ldct_ext.networks.layers import CBAM, TAM, SobelBlock
from ldct_ext.networks.redcnn import RedCNN
from ldct_ext.networks.unet import UNet

__all__ = ["CBAM", "TAM", "RedCNN", "SobelBlock", "UNet"]
