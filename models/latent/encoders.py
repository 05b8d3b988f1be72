"""Preprocessing, encoders and decoders for vectors, images and dicts of both."""

import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, mse_loss, pad

from mbrl.angles import encode_angles
from mbrl.episodes import Episode
from mbrl.indexing import get_index_tensor
from mbrl.models.common.normalizer import Standardizer
from mbrl.models.common.replay_buffer import ReplayBuffer
from mbrl.models.latent.settings import LatentSettings
from mbrl.spaces import DEFAULT_IMAGE_SIZE, PIXELS_KEY, VECTOR_KEY, Observation, Shape
from mbrl.spec import Spec

_GRID_SIZE = 4  # The last layer of patches is a grid of 4 x 4.
_STATISTICS_IMAGE_COUNT = 1024
_IMAGE_BATCH_SIZE = 128


class Preprocessor(nn.Module):
    """Converts observations to normalized network inputs and back, and builds their networks.

    Calling it on observations [..., ...] returns inputs [..., size] of mean 0 and variance 1. That
    is `extract_features`, which does not depend on the data, followed by `normalize_features`.

    Attributes:
        size: the length of an input.
    """

    size: int

    def fit_statistics(self, observations: Observation) -> None:
        """Set the normalization from `observations` [N, ...]."""
        raise NotImplementedError

    def extract_features(self, observations: Observation) -> Observation:
        """Convert `observations` [N, ...] to features [N, size], or to a dict of such parts."""
        raise NotImplementedError

    def load_features(self, buffer: ReplayBuffer) -> Observation:
        """Return the features of all observations of `buffer`, which caches them."""
        raise NotImplementedError

    def normalize_features(self, features: Observation) -> Tensor:
        """Convert `features` with any leading axes to inputs [..., size]."""
        raise NotImplementedError

    def denormalize_inputs(self, inputs: Tensor) -> Observation:
        """Convert `inputs` [..., size] back to observations."""
        raise NotImplementedError

    def build_encoder(self, width: int) -> nn.Sequential:
        """Build a network from inputs [..., size] to activations [..., width]."""
        raise NotImplementedError

    def build_decoder(self, width: int) -> nn.Sequential:
        """Build a network from activations [..., width] to inputs [..., size]."""
        raise NotImplementedError

    def compute_loss(self, decoder: nn.Sequential, latents: Tensor, inputs: Tensor) -> Tensor:
        """Return the mean squared error of `decoder(latents)` against `inputs`, up to a constant.

        Args:
            decoder: a network whose last layers are those of `build_decoder`.
            latents: [..., L].
            inputs: [..., size].
        """
        return mse_loss(decoder(latents), inputs)

    def compute_error(self, decoded: Tensor, inputs: Tensor) -> Tensor:
        """Return the mean squared error [...] of `decoded` against `inputs`, both [..., size]."""
        return (decoded - inputs).to(decoded.dtype).square_().mean(-1, dtype=torch.float32)

    def split_inputs(self, inputs: Tensor) -> dict[str, Tensor]:
        """Split `inputs` [..., size] by the name of each part of the observation.

        Images are in levels of 0 to 255, less the mean image. The vector stays standardized.
        """
        raise NotImplementedError


def build_preprocessor(spec: Spec, settings: LatentSettings) -> Preprocessor:
    """Build the preprocessor for the observations of `spec`."""
    parts: dict[str, Preprocessor] = {
        name: ImagePreprocessor(settings.channels, settings.resolution, settings.blur, shape, name)
        for name, shape in spec.image_shapes.items()
    }
    if spec.has_vector:
        parts[VECTOR_KEY] = VectorPreprocessor(spec)
    return next(iter(parts.values())) if len(parts) == 1 else DictPreprocessor(parts)


def _load_column(
    preprocessor: Preprocessor, buffer: ReplayBuffer, name: str, settings: Hashable
) -> Tensor:
    """Return the features of the observation part `name`, which depend only on `settings`."""

    def extract_rows(episode: Episode) -> Tensor:
        part = np.require(episode.observation_parts[name], requirements=["C", "W"])
        return preprocessor.extract_features(torch.from_numpy(part).to(buffer.device, dtype))

    dtype = buffer.vector_dtype if name == VECTOR_KEY else torch.uint8
    return buffer.get_column(("features", name, settings, dtype), extract_rows)


class VectorPreprocessor(Preprocessor):
    """Standardizes a vector, after it has encoded each angle as its cosine and sine."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.angles, self.size = list(spec.angles), spec.observation_dim + len(spec.angles)
        self.standardizer = Standardizer(self.size)

    def forward(self, observations: Tensor) -> Tensor:
        return self.standardizer(encode_angles(observations, self.angles))

    def fit_statistics(self, observations: Tensor) -> None:
        self.standardizer.fit_statistics(self.extract_features(observations))

    def extract_features(self, observations: Tensor) -> Tensor:
        return encode_angles(observations, self.angles)

    def load_features(self, buffer: ReplayBuffer) -> Tensor:
        return _load_column(self, buffer, VECTOR_KEY, tuple(self.angles))

    def normalize_features(self, features: Tensor) -> Tensor:
        return self.standardizer(features)

    def denormalize_inputs(self, inputs: Tensor) -> Tensor:
        values = self.standardizer.denormalize(inputs)
        if not self.angles:
            return values
        values, sines = values.split([self.size - len(self.angles), len(self.angles)], dim=-1)
        angle_indices = get_index_tensor(self.angles, values)
        return values.index_copy(-1, angle_indices, sines.atan2(values[..., angle_indices]))

    def build_encoder(self, width: int) -> nn.Sequential:
        return nn.Sequential(nn.Linear(self.size, width), nn.SiLU())

    def build_decoder(self, width: int) -> nn.Sequential:
        return nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, self.size))

    def split_inputs(self, inputs: Tensor) -> dict[str, Tensor]:
        return {VECTOR_KEY: inputs}


class ImagePreprocessor(Preprocessor):
    """Resamples an image and subtracts the mean image, so that a network learns only what moves.

    Each layer is a convolution whose stride equals its kernel size. The pixels are ordered as
    nested patches, which makes it a matrix product on a view and halves its time on a CPU.

    Args:
        channels: the output channels of each layer. Each after the first joins 2 x 2 patches.
        resolution: the side of the square to which images are resampled.
        blur: the standard deviation of a Gaussian filter in 64ths of each side, or 0. A thin
            moving object changes a blurred image smoothly, which takes fewer frames to learn.
        shape: the (height, width, channels) of an image.
        name: its key in a dict observation.
    """

    background: Tensor
    mean: Tensor
    std: Tensor
    row_kernel: Tensor | None
    column_kernel: Tensor | None

    def __init__(
        self,
        channels: Sequence[int],
        resolution: int,
        blur: float,
        shape: Shape = (DEFAULT_IMAGE_SIZE, DEFAULT_IMAGE_SIZE, 3),
        name: str = PIXELS_KEY,
    ) -> None:
        super().__init__()
        height, width, channel_count = shape
        merge_count = len(channels) - 1
        self.resolution, self.blur, self.shape, self.name = resolution, blur, shape, name
        self.patch_size = resolution // _GRID_SIZE >> merge_count
        self.size = resolution**2 * channel_count
        # Both image axes are split into the grid, the merges and the patch, and then interleaved.
        nesting = (_GRID_SIZE, *[2] * merge_count, self.patch_size)
        self._split_shape = (*nesting, *nesting[:-1], self.patch_size * channel_count)
        self._axis_order = [
            axis + offset for axis in range(len(nesting)) for offset in (0, len(nesting))
        ]
        input_sizes = (self.patch_size**2 * channel_count, *(4 * count for count in channels[:-1]))
        self._patch_layer_sizes = [*zip(input_sizes, channels, strict=True)]
        self.register_buffer("background", torch.zeros(shape))
        self.register_buffer("mean", torch.zeros(self.size))
        self.register_buffer("std", torch.tensor(64.0))
        for buffer_name, side in (("row_kernel", height), ("column_kernel", width)):
            kernel = _build_gaussian_kernel(side, resolution, blur) if blur else None
            self.register_buffer(buffer_name, kernel, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        features = self.extract_features(images.reshape(-1, *self.shape))
        return self.normalize_features(features).view(*images.shape[:-3], -1)

    def fit_statistics(self, observations: Tensor) -> None:
        images = observations[:: -(-len(observations) // _STATISTICS_IMAGE_COUNT)]
        self.background.copy_(images.mean(0, dtype=torch.float32))
        features = self.extract_features(images).to(torch.float32, copy=True)
        self.mean.copy_(features.mean(0))
        self.std.copy_(features.sub_(self.mean).square_().mean().sqrt().clamp(min=0.5))

    def extract_features(self, observations: Tensor) -> Tensor:
        if len(observations) > _IMAGE_BATCH_SIZE:
            chunks = observations.split(_IMAGE_BATCH_SIZE)
            return torch.cat([self.extract_features(chunk) for chunk in chunks])
        if self.row_kernel is None or self.column_kernel is None:
            resampled = _resize_images(observations, (self.resolution, self.resolution))
        else:
            rows = self.row_kernel @ observations.flatten(2).float()
            resampled = (rows.unflatten(2, self.shape[1:]).mT @ self.column_kernel.T).mT
        patches = resampled.reshape(len(observations), *self._split_shape)
        return patches.permute(0, *(1 + axis for axis in self._axis_order)).flatten(1)

    def load_features(self, buffer: ReplayBuffer) -> Tensor:
        return _load_column(self, buffer, self.name, (self._split_shape, self.blur))

    def normalize_features(self, features: Tensor) -> Tensor:
        dtype = torch.bfloat16 if torch.is_autocast_enabled("cpu") else torch.float32
        return features.to(dtype, copy=True).sub_(self.mean.to(dtype)).div_(self.std)

    def denormalize_inputs(self, inputs: Tensor) -> Tensor:
        """Convert `inputs` to uint8 images, whose moving parts have only the model's resolution."""
        order = self._axis_order
        patches = inputs.reshape(-1, *(self._split_shape[axis] for axis in order))
        row_major = patches.permute(0, *(1 + order.index(axis) for axis in range(len(order))))
        small_images = row_major.reshape(len(row_major), self.resolution, self.resolution, -1)
        foreground = _resize_images(small_images, self.shape[:2])
        images = torch.addcmul(self.background, foreground, self.std).round().clamp(0, 255).byte()
        return images.reshape(*inputs.shape[:-1], *self.shape)

    def build_encoder(self, width: int) -> nn.Sequential:
        layers = _build_patch_layers(self._list_layer_sizes(width))
        return nn.Sequential(*layers, nn.LayerNorm(width), nn.SiLU())

    def build_decoder(self, width: int) -> nn.Sequential:
        layers = _build_patch_layers(sizes[::-1] for sizes in self._list_layer_sizes(width)[::-1])
        next(layers[-1].parameters()).data.mul_(0.4)  # The first outputs are near the mean image.
        return nn.Sequential(*layers)

    def compute_loss(self, decoder: nn.Sequential, latents: Tensor, inputs: Tensor) -> Tensor:
        # The square is expanded around the last layer, so that no image is materialized.
        weight, bias = decoder[-1].parameters()
        affine = torch.cat([weight, bias[:, None]], dim=1)
        patches = pad(decoder[:-1](latents).reshape(-1, weight.shape[1]), (0, 1), value=1)
        projected_inputs = inputs.reshape(-1, len(affine)) @ affine
        factors = torch.addmm(projected_inputs, patches, affine.T @ affine, beta=-2)
        return factors.flatten() @ patches.flatten() / inputs.numel()

    def split_inputs(self, inputs: Tensor) -> dict[str, Tensor]:
        return {self.name: inputs * self.std}

    def _list_layer_sizes(self, width: int) -> list[tuple[int, int]]:
        """List the input and output size of each layer of the encoder."""
        return [*self._patch_layer_sizes, (_GRID_SIZE**2 * self._patch_layer_sizes[-1][1], width)]


class DictPreprocessor(Preprocessor):
    """Concatenates the inputs of several images, or of images and a vector.

    Each part has its own encoder and decoder, and the same weight in the loss whatever its size.
    """

    def __init__(self, parts: Mapping[str, Preprocessor]) -> None:
        super().__init__()
        # The stored weights must not depend on the order of the keys.
        self._parts = {name: parts[name] for name in sorted(parts)}
        self.parts = nn.ModuleList(self._parts.values())
        self._sizes = [part.size for part in self._parts.values()]
        self.size = sum(self._sizes)

    def forward(self, observations: Observation) -> Tensor:
        return torch.cat([part(observations[name]) for name, part in self._parts.items()], dim=-1)

    def fit_statistics(self, observations: Observation) -> None:
        for name, part in self._parts.items():
            part.fit_statistics(observations[name])

    def extract_features(self, observations: Observation) -> Observation:
        return {
            name: part.extract_features(observations[name]) for name, part in self._parts.items()
        }

    def load_features(self, buffer: ReplayBuffer) -> Observation:
        return {name: part.load_features(buffer) for name, part in self._parts.items()}

    def normalize_features(self, features: Observation) -> Tensor:
        inputs = [part.normalize_features(features[name]) for name, part in self._parts.items()]
        return torch.cat(inputs, dim=-1)

    def denormalize_inputs(self, inputs: Tensor) -> Observation:
        values = self._split_by_name(inputs)
        return {name: part.denormalize_inputs(values[name]) for name, part in self._parts.items()}

    def build_encoder(self, width: int) -> nn.Sequential:
        encoders = [part.build_encoder(width) for part in self._parts.values()]
        fusion = nn.Linear(len(encoders) * width, width)
        return nn.Sequential(_Branches(encoders, self._sizes), fusion, nn.SiLU())

    def build_decoder(self, width: int) -> nn.Sequential:
        return nn.Sequential(_Branches(part.build_decoder(width) for part in self._parts.values()))

    def compute_loss(self, decoder: nn.Sequential, latents: Tensor, inputs: Tensor) -> Tensor:
        hidden, targets = decoder[:-1](latents), self._split_by_name(inputs)
        losses = [
            part.compute_loss(branch, hidden, targets[name])
            for (name, part), branch in zip(self._parts.items(), decoder[-1], strict=True)  # type: ignore[call-overload]
        ]
        return torch.stack(losses).mean()

    def compute_error(self, decoded: Tensor, inputs: Tensor) -> Tensor:
        squared_errors = (decoded.float() - inputs).square().split(self._sizes, dim=-1)
        return torch.stack([part.mean(-1) for part in squared_errors]).mean(0)

    def split_inputs(self, inputs: Tensor) -> dict[str, Tensor]:
        values = self._split_by_name(inputs)
        return {name: part.split_inputs(values[name])[name] for name, part in self._parts.items()}

    def _split_by_name(self, inputs: Tensor) -> dict[str, Tensor]:
        return dict(zip(self._parts, inputs.split(self._sizes, dim=-1), strict=True))


class _Branches(nn.ModuleList):
    """Concatenates the outputs of `networks`, which share the input or split it by `sizes`."""

    def __init__(self, networks: Iterable[nn.Module], sizes: list[int] | None = None) -> None:
        super().__init__(networks)
        self.sizes = sizes

    def forward(self, inputs: Tensor) -> Tensor:
        parts = inputs.split(self.sizes, dim=-1) if self.sizes else (inputs,) * len(self)
        return torch.cat([network(part) for network, part in zip(self, parts, strict=True)], dim=-1)


class _PatchLinear(nn.Linear):
    """Applies one linear map to each consecutive group of `in_features` values of the last axis."""

    def reset_parameters(self) -> None:
        super().reset_parameters()
        # With torch's default initialization, activations vanish within a few layers.
        nn.init.kaiming_uniform_(self.weight)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.reshape(-1, self.in_features)).view(*input.shape[:-1], -1)


def _build_patch_layers(layer_sizes: Iterable[tuple[int, int]]) -> list[nn.Module]:
    """Build a `_PatchLinear` for each pair of sizes, with a SiLU between consecutive ones."""
    pairs = ((_PatchLinear(*sizes), nn.SiLU()) for sizes in layer_sizes)
    return [*itertools.chain.from_iterable(pairs)][:-1]


def _build_gaussian_kernel(side: int, resolution: int, blur: float) -> Tensor:
    """Return the weight [resolution, side] of each pixel of one image axis in each sample."""
    centers = (torch.arange(resolution) + 0.5) * side / resolution
    offsets = (torch.arange(side) + 0.5 - centers[:, None]) / (blur * side / DEFAULT_IMAGE_SIZE)
    weights = (-offsets.square() / 2).softmax(1)
    return weights.where(weights > 1e-6, 0.0)  # Denormal numbers would slow the products down.


def _resize_images(images: Tensor, size: Shape) -> Tensor:
    """Resize `images` [B, any, any, C] to [B, *size, C]."""
    if images.shape[1:3] == size:
        return images
    planes = images.permute(0, 3, 1, 2)
    planes = planes if planes.is_cpu else planes.float()  # Only the CPU resizes uint8.
    return interpolate(planes, size, mode="bilinear", antialias=True).permute(0, 2, 3, 1)
