"""The hyperparameters that all latent models share."""

from dataclasses import dataclass

from mbrl.validation import (
    MAX_ELEMENT_COUNT,
    require_between,
    require_choice,
    require_count,
    require_size,
)


@dataclass(frozen=True, kw_only=True)
class LatentSettings:
    """The keyword arguments of a `LatentModel`. A subclass adds its own fields.

    Attributes:
        width: the number of units in each hidden layer.
        channels: the output channels of each layer of the image encoder. With more layers, the
            first has smaller patches.
        resolution: the side of the square to which images are resampled: 8, 16, 32 or 64.
        blur: the standard deviation of the Gaussian filter before resampling, in pixels of a
            64 x 64 image. It scales with each side of the image. 0 disables the filter.
        batch_size: the number of sequences in a training batch.
        length: the number of transitions in each sequence. Short sequences do not train a long
            memory.
        learning_rate: the peak learning rate of AdamW.
        seed: the seed of the initial weights and, by default, of the batches.
    """

    width: int = 96
    channels: tuple[int, ...] = (32,)
    resolution: int = 16
    blur: float = 3.0
    batch_size: int = 14
    length: int = 18
    learning_rate: float = 6e-3
    seed: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "channels", tuple(self.channels))
        require_count(width=self.width, batch_size=self.batch_size, length=self.length)
        require_count(1, **{f"channels[{i}]": count for i, count in enumerate(self.channels)})
        require_count(0, seed=self.seed)
        require_between(0, 1, learning_rate=self.learning_rate)
        require_size(
            "A batch",
            MAX_ELEMENT_COUNT,
            sequences=self.batch_size,
            steps=self.length,
            width=self.width,
        )
        require_between(0, 64, blur=self.blur)
        require_choice("resolution", self.resolution, (8, 16, 32, 64))
        max_layer_count = self.resolution.bit_length() - 2
        require_between(1, max_layer_count, **{"len(channels)": len(self.channels)})
