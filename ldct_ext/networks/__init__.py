"""One U-Net, its optional parts, and the baselines."""

from ldct_ext.networks.ctformer import CTformer
from ldct_ext.networks.edcnn import EDCNN
from ldct_ext.networks.layers import CBAM, TAM, SobelBlock
from ldct_ext.networks.qae import QAE
from ldct_ext.networks.redcnn import RedCNN
from ldct_ext.networks.unet import UNet

__all__ = ["CBAM", "EDCNN", "QAE", "TAM", "CTformer", "RedCNN", "SobelBlock", "UNet"]
