"""RED-CNN (Chen et al., IEEE TMI 2017), the field's usual baseline."""

from torch import Tensor, nn
from torch.nn import functional as F

MARGIN = 20  # what five unpadded 5x5 convolutions take off a side's length


class RedCNN(nn.Module):
    """Five convolutions and five transposed ones, with three shortcuts. Takes and returns HU.

    The paper's closing ReLU is left out, and the last layer starts at zero, so that it trains on centred values.
    """

    def __init__(self, width: int = 96, input_hu: float = 100, output_hu: float = 30) -> None:
        super().__init__()
        self.input_hu, self.output_hu = input_hu, output_hu
        self.encoder = nn.ModuleList(nn.Conv2d(width if n else 1, width, 5) for n in range(5))
        self.decoder = nn.ModuleList(nn.ConvTranspose2d(width, width, 5) for _ in range(4))
        self.head = nn.ConvTranspose2d(width, 1, 5)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)

    def forward(self, low: Tensor) -> Tensor:
        rows, columns = low.shape[-2:]
        missing = [0, max(0, MARGIN + 1 - columns), 0, max(0, MARGIN + 1 - rows)]
        features = F.pad(low / self.input_hu, missing, mode="replicate")
        shortcuts: list[Tensor] = []
        for n, convolution in enumerate(self.encoder):
            features = convolution(features).relu()
            if n % 2:
                shortcuts.append(features)
        for n, convolution in enumerate(self.decoder):
            features = convolution(features)
            features = (features if n % 2 else features + shortcuts.pop()).relu()
        return low + self.output_hu * self.head(features)[:, :, :rows, :columns].float()
