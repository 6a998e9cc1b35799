"""CTformer (Wang et al., Phys Med Biol 2023): a transformer on overlapping tokens, with no convolution."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

SMALLEST_SIDE = 19  # that leaves one token in the middle
SHIFT = 2  # of the feature maps between blocks, cyclically


def mlp(width: int, hidden: int) -> nn.Sequential:
    return nn.Sequential(nn.LayerNorm(width), nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))


def linear_attention(query: Tensor, key: Tensor, value: Tensor, directions: Tensor) -> Tensor:
    """Attention through positive random features (Choromanski et al., 2021), as softmaxes, which cannot overflow."""
    log_features = key @ directions.T - key.square().sum(-1, keepdim=True) / 2
    weights = (query @ directions.T + log_features.logsumexp(1, keepdim=True)).softmax(-1)
    return weights @ (log_features.softmax(1).mT @ value)


class Performer(nn.Module):
    """A transformer block that changes the tokens' width, so that its shortcut starts at the values."""

    directions: Tensor

    def __init__(self, in_width: int, width: int) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.LayerNorm(in_width), nn.Linear(in_width, 3 * width))
        self.project, self.mlp = nn.Linear(width, width), mlp(width, width)
        self.register_buffer("directions", nn.init.orthogonal_(torch.empty(width // 2, width), (width // 2) ** 0.5))

    def forward(self, tokens: Tensor) -> Tensor:
        query, key, value = self.embed(tokens).float().chunk(3, dim=-1)
        with torch.autocast(tokens.device.type.replace("meta", "cpu"), enabled=False):
            attended = linear_attention(query, key, value, self.directions)
        tokens = value + self.project(attended)
        return tokens + self.mlp(tokens)


class Transformer(nn.Module):
    """The middle block: sinusoidal positions and full attention."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.embed = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.project, self.mlp, self.norm = nn.Linear(width, width), mlp(width, 2 * width), nn.LayerNorm(width)

    def forward(self, tokens: Tensor) -> Tensor:
        count, width = tokens.shape[1:]
        frequencies = 10000 ** (-torch.arange(0, width, 2, device=tokens.device) / width)
        angles = torch.arange(count, device=tokens.device)[:, None] * frequencies
        tokens = tokens + torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)
        query, key, value = self.embed(tokens).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        tokens = tokens + self.project(F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))
        return self.norm(tokens + self.mlp(tokens))


class CTformer(nn.Module):
    """Takes and returns HU. It attends over all that it is given, so run it in windows of the training patch's size.

    Args:
        input_hu: the paper's. The first layer normalises each token, so only its epsilon shows the noise's size.
    """

    def __init__(self, width: int = 64, heads: int = 8, input_hu: float = 4096, output_hu: float = 5) -> None:
        super().__init__()
        self.input_hu, self.output_hu = input_hu, output_hu
        self.encoder = nn.ModuleList([Performer(49, width), Performer(9 * width, width)])
        self.middle = nn.Sequential(nn.Linear(9 * width, width), Transformer(width, heads), nn.Linear(width, 9 * width))
        self.decoder = nn.ModuleList([Performer(width, 9 * width), Performer(width, 49)])
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.trunc_normal_(layer.weight, std=0.02)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)

    def forward(self, low: Tensor) -> Tensor:
        rows, columns = low.shape[-2:]
        size = [max(length + 1 - length % 2, SMALLEST_SIDE) for length in (rows, columns)]  # tokens cover odd sides
        outer = [(length - 5) // 2 for length in size]
        inner = [length - 4 for length in outer]
        image = F.pad(low / self.input_hu, [0, size[1] - columns, 0, size[0] - rows], mode="replicate")

        first = self.encoder[0](F.unfold(image, 7, stride=2).mT)
        second = self.encoder[1](_merged(first, outer, dilation=2))
        tokens = self.middle(_merged(second, inner, dilation=1))
        tokens = self.decoder[0](_split(tokens, inner, dilation=1) + second)
        tokens = self.decoder[1](_split(tokens, outer, dilation=2) + first)
        return low - self.output_hu * F.fold(tokens.mT.float(), tuple(size), 7, stride=2)[:, :, :rows, :columns]


def _merged(tokens: Tensor, grid: list[int], dilation: int) -> Tensor:
    """Token2Token: shifts the grid of tokens, and makes one token of each 3x3 neighbourhood."""
    return F.unfold(tokens.mT.unflatten(2, grid).roll((SHIFT, SHIFT), (2, 3)), 3, dilation).mT


def _split(tokens: Tensor, grid: list[int], dilation: int) -> Tensor:
    return F.fold(tokens.mT, tuple(grid), 3, dilation).roll((-SHIFT, -SHIFT), (2, 3)).flatten(2).mT
