"""The quadratic autoencoder (Fan et al., IEEE TMI 2020)."""

from torch import Tensor, nn
from torch.nn import functional as F


class Quadratic(nn.Module):
    """A layer of quadratic neurons, (r * x)(g * x) + b * x^2. It starts as the linear layer r."""

    def __init__(self, in_channels: int, out_channels: int, padding: int = 1, transposed: bool = False) -> None:
        super().__init__()
        kind = nn.ConvTranspose2d if transposed else nn.Conv2d
        self.r, self.g, self.b = (kind(in_channels, out_channels, 3, padding=padding) for _ in range(3))
        for name, parameter in self.named_parameters():
            nn.init.constant_(parameter, float(name == "g.bias"))
        nn.init.trunc_normal_(self.r.weight, std=0.1, a=-0.2, b=0.2)

    def forward(self, features: Tensor) -> Tensor:
        return self.r(features) * self.g(features) + self.b(features * features)


class QAE(nn.Module):
    """Five quadratic convolutions and five transposed ones, with three shortcuts. Takes and returns HU.

    Args:
        limit_hu: the layers see nothing beyond this. Each squares its input, so metal would overflow.
    """

    def __init__(self, width: int = 15, input_hu: float = 400, output_hu: float = 100, limit_hu: float = 1100) -> None:
        super().__init__()
        self.input_hu, self.output_hu, self.limit_hu = input_hu, output_hu, limit_hu
        self.encoder = nn.ModuleList(Quadratic(width if n else 1, width, int(n < 4)) for n in range(5))
        self.decoder = nn.ModuleList(Quadratic(width, width, int(n > 0), transposed=True) for n in range(4))
        self.head = Quadratic(width, 1, transposed=True)
        nn.init.zeros_(self.head.r.weight)

    def forward(self, low: Tensor) -> Tensor:
        rows, columns = low.shape[-2:]
        features = low.clamp(-self.limit_hu, self.limit_hu) / self.input_hu
        features = F.pad(features, [0, max(0, 3 - columns), 0, max(0, 3 - rows)], mode="replicate")
        shortcuts: list[Tensor] = []
        for n, layer in enumerate(self.encoder):
            features = layer(features).relu()
            if n % 2:
                shortcuts.append(features)
        for n, layer in enumerate(self.decoder):
            features = layer(features)
            features = (features if n % 2 else features + shortcuts.pop()).relu()
        return low + self.output_hu * self.head(features)[:, :, :rows, :columns].float()
