"""EDCNN (Liang et al., ICSP 2020), where CECDM's Sobel block comes from."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ldct_ext.networks.layers import SobelBlock


class EDCNN(nn.Module):
    """Eight blocks of a 1x1 and a 3x3 convolution, each also given the image and its edge maps. Takes and returns HU.

    The paper's closing activation is left out, and the last layer starts at zero, so that it trains on centred values.
    """

    def __init__(self, width: int = 32, sobel_groups: int = 8, input_hu: float = 200, output_hu: float = 30) -> None:
        super().__init__()
        self.input_hu, self.output_hu = input_hu, output_hu
        self.edges = SobelBlock(1, sobel_groups)
        nn.init.ones_(self.edges.scale)
        shared = 1 + 4 * sobel_groups

        def block(in_channels: int, out_channels: int) -> nn.Sequential:
            fuse, convolve = nn.Conv2d(in_channels, width, 1), nn.Conv2d(width, out_channels, 3, padding=1)
            for layer in (fuse, convolve):  # under PyTorch's default, the first blocks' gradients underflow in float16
                nn.init.kaiming_normal_(layer.weight)
            return nn.Sequential(fuse, nn.LeakyReLU(), convolve)

        self.blocks = nn.ModuleList(block(shared + width if n else shared, width) for n in range(7))
        self.head = block(shared + width, 1)
        for parameter in self.head[-1].parameters():
            nn.init.zeros_(parameter)

    def forward(self, low: Tensor) -> Tensor:
        features = edges = self.edges(low / self.input_hu)
        for block in self.blocks:
            features = torch.cat([edges, F.leaky_relu(block(features))], dim=1)
        return low + self.output_hu * self.head(features).float()
