"""The backbone of both bundles."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ldct_ext.errors import InputError
from ldct_ext.networks.gates import GiveBack, SkipGate, doubled
from ldct_ext.networks.layers import CBAM, TAM, SobelBlock
from ldct_ext.networks.sizes import cropped, pad_to_multiple
from ldct_ext.networks.tiles import spread

TIME_FEATURES = 32


class Stem(nn.Conv2d):
    """Convolves channels that come in parts. In ONNX Runtime, joining them would take longer than the convolution."""

    def __init__(self, in_channels: int, width: int, fold: int) -> None:
        super().__init__(in_channels, width, 2 + fold, stride=fold, padding=1)
        self.takes_parts = True  # TorchScript can tell modules apart only by their attributes

    def forward(self, parts: list[Tensor]) -> Tensor:  # type: ignore[override]
        if not torch.jit.is_tracing():
            images = torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]
            return self._conv_forward(images.contiguous(memory_format=torch.channels_last), self.weight, self.bias)
        weights = self.weight.split([int(part.shape[1]) for part in parts], dim=1)
        features = self._conv_forward(parts[0], weights[0], self.bias)
        for n in range(1, len(parts)):
            features = self._conv_forward(parts[n], weights[n], None) + features
        return features


class Residual(nn.Module):
    def __init__(self, channels: int, inner: int, second_kernel: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(channels, inner, 3, padding=1)
        self.second = nn.Conv2d(inner, channels, second_kernel, padding=second_kernel // 2)

    def forward(self, features: Tensor) -> Tensor:
        return self.second(self.first(features).relu_()).add_(features)


class Stage(nn.Module):
    """The embedding and any skip connection, then residual blocks. It takes features that went through `resample`."""

    def __init__(
        self, resample: nn.Module, width: int, blocks: Iterable[nn.Module], enlarges: bool, gate: SkipGate | None
    ) -> None:
        super().__init__()
        self.resample, self.blocks, self.gate = resample, nn.Sequential(*blocks), gate
        self.width, self.enlarges = width, enlarges

    def forward(
        self, features: Tensor, embedding: Tensor, tiled: bool, gain: Tensor | None, skip: Tensor | None = None
    ) -> Tensor:
        if gain is not None:
            features = features * gain
        features = features.add_(spread(embedding, features) if tiled else embedding)
        if torch.jit.is_tracing():  # this changes no value, but takes ONNX Runtime back to its faster memory layout
            features = F.conv2d(features, torch.ones(self.width, 1, 1, 1).to(features), groups=self.width)
        if self.enlarges:  # last, so that the rest works on a quarter of the pixels
            features = doubled(features)
        return self.blocks(features if skip is None else features.add_(skip))


class UNet(nn.Module):
    """A U-Net without normalisation, so that patches train it for whole slices. Its output starts at zero.

    Args:
        full_resolution: the layout of CoreDiff and the CECDM paper: a first level at full resolution, and average
            pooling. Otherwise a strided stem and a pixel-shuffle head keep all the work at half resolution or less.
        sobel_groups: sets of four edge maps to add to the input.
        blocks: the residual blocks of every stage, or of each in turn, down and then up.
        second_kernel: the size of each block's second convolution.
        inner_width: the least width between the two convolutions of a block.
        bilinear: go up by interpolation, which is quicker than a transposed convolution and as good.
        geometry: whether it is told the logs of the pixel size and the slice step.
        gated: coarser features scale each skip connection, and set what a second output gives back.
        gate_floor: the least that CBAM's gates let through.
        pooling_window: the side, in input pixels, of the tiles that CBAM and TAM pool over; 0 for the whole image.
    """

    frequencies: Tensor

    def __init__(
        self,
        in_channels: int,
        widths: Sequence[int] = (24, 48, 96),
        blocks: int | Sequence[int] = 1,
        full_resolution: bool = False,
        sobel_groups: int = 0,
        cbam: bool = False,
        tam: bool = False,
        pooling_window: int = 0,
        out_channels: int = 1,
        second_kernel: int = 3,
        geometry: bool = False,
        gate_floor: float = 0.0,
        inner_width: int = 0,
        bilinear: bool = False,
        gated: bool = False,
    ) -> None:
        super().__init__()
        self.in_channels, self.out_channels = in_channels, out_channels
        fold = 1 if full_resolution else 2
        self.multiple = max(4, fold * 2 ** (len(widths) - 1))
        self.stage_widths = [*widths, *widths[-2::-1]]

        def down(narrow: int, wide: int) -> nn.Module:
            if full_resolution:
                return nn.Sequential(nn.AvgPool2d(2), nn.Conv2d(narrow, wide, 1))
            return nn.Conv2d(narrow, wide, 2, stride=2)

        def up(level: int) -> nn.Module:
            window = pooling_window // (fold * 2**level)
            attention = CBAM(widths[level], window, gate_floor) if cbam else nn.Identity()
            wide, narrow = widths[level], widths[level - 1]
            return nn.Sequential(
                attention, nn.Conv2d(wide, narrow, 1) if bilinear else nn.ConvTranspose2d(wide, narrow, 2, stride=2)
            )

        self.edges = SobelBlock(in_channels, sobel_groups) if sobel_groups else None
        stem = Stem(in_channels + 4 * sobel_groups, widths[0], fold)
        resamplers = [stem, *(down(a, b) for a, b in pairwise(widths)), *map(up, range(len(widths) - 1, 0, -1))]
        counts = [blocks] * len(resamplers) if isinstance(blocks, int) else blocks
        if len(counts) != len(resamplers):
            raise InputError(
                f"{len(widths)} widths make {len(resamplers)} stages: give `blocks` for each, or one number"
            )
        stages = []
        for n, (resample, width, count) in enumerate(zip(resamplers, self.stage_widths, counts, strict=True)):
            residuals = (Residual(width, max(width, inner_width), second_kernel) for _ in range(count))
            rises = n >= len(widths)
            gate = SkipGate(self.stage_widths[n - 1], width) if gated and rises else None
            stages.append(Stage(resample, width, residuals, bilinear and rises, gate))
        self.encoder, self.decoder = nn.ModuleList(stages[: len(widths)]), nn.ModuleList(stages[len(widths) :])
        self.head = nn.Conv2d(widths[0], out_channels * fold**2, 3, padding=1)
        self.give_back = GiveBack(widths[1]) if gated and out_channels == 2 and len(widths) > 1 else None
        self.unfold = nn.PixelShuffle(fold)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)

        self.register_buffer("frequencies", torch.logspace(-1, 1.5, TIME_FEATURES // 2), persistent=False)
        self.time = nn.Sequential(nn.Linear(TIME_FEATURES, 64), nn.SiLU(), nn.Linear(64, sum(self.stage_widths)))
        self.geometry = (
            nn.Sequential(nn.Linear(2, 32), nn.SiLU(), nn.Linear(32, sum(self.stage_widths))) if geometry else None
        )
        self.tam = TAM(sum(self.stage_widths), pooling_window) if tam else None

    def forward(
        self, images: Tensor, time: Tensor, context: Tensor | None = None, geometry: Tensor | None = None
    ) -> Tensor:
        """`time`, from 0 to 1, has one value for the batch or one for each image. `context` switches TAM on."""
        return self.on_parts([images], time, context, geometry)

    def on_parts(self, parts: list[Tensor], time: Tensor, context: Tensor | None, geometry: Tensor | None) -> Tensor:
        """The same, for an image whose channels are not yet joined."""
        angles = time.view(-1, 1) * self.frequencies
        embedding = self.time(torch.cat([angles.sin(), angles.cos()], dim=1))[:, :, None, None]
        if self.tam is not None:  # noqa: SIM102 (TorchScript needs the two tests apart)
            if context is not None:
                embedding = self.tam(embedding, pad_to_multiple(context, self.multiple))
        tiled = self.tam is not None and context is not None
        embeddings = list(embedding.split(self.stage_widths, dim=1))
        # Geometry scales the features. Added to them, it would drown the faint ones of a quiet scan.
        gains: list[Tensor] = []
        if self.geometry is not None:  # noqa: SIM102
            if geometry is not None:
                gains = list((1 + self.geometry(geometry).tanh())[:, :, None, None].split(self.stage_widths, dim=1))

        padded = [pad_to_multiple(part, self.multiple) for part in parts]
        if self.edges is not None:
            padded.append(self.edges.maps(padded))
        skips: list[Tensor] = []
        for stage in self.encoder:
            features = stage.resample(padded if hasattr(stage.resample, "takes_parts") else skips[-1])  # type: ignore[operator]
            skips.append(stage(features, embeddings.pop(0), tiled, gains.pop(0) if len(gains) else None))
        features = coarser = skips.pop()
        for stage in self.decoder:
            coarser, skip, gain = features, skips.pop(), gains.pop(0) if len(gains) else None
            if stage.gate is not None:
                skip = stage.gate(skip, coarser)  # type: ignore[operator]
            features = stage(stage.resample(coarser), embeddings.pop(0), tiled, gain, skip)  # type: ignore[operator]
        residuals = self.head(features)
        if self.give_back is not None:
            residuals = self.give_back(residuals, coarser)
        return cropped(self.unfold(residuals), parts[0]).float()
