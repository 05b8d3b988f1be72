"""The preprocessors of latent models, and their goal embedding."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter

import mbrl
from mbrl.models import LatentSettings, ReplayBuffer
from mbrl.models.latent.encoders import ImagePreprocessor, VectorPreprocessor, build_preprocessor
from mbrl.models.latent.slow_features import SlowFeatures


def make_images(*shape):
    return torch.randint(256, shape, generator=torch.Generator(), dtype=torch.uint8)


@pytest.mark.parametrize("channels", [(4,), (4, 4), (4, 4, 4)])
def test_image_preprocessor_is_invertible_and_first_layer_is_a_convolution(channels):
    images = make_images(3, 64, 64, 3)
    preprocessor = ImagePreprocessor(channels, 64, blur=0)
    layer, side = preprocessor.build_encoder(8)[0], preprocessor.patch_size
    kernel = layer.weight.view(-1, side, side, 3).permute(0, 3, 1, 2)
    expected = torch.conv2d(images.permute(0, 3, 1, 2) / 64, kernel, layer.bias, stride=side)
    actual = layer(preprocessor(images))
    assert torch.allclose(actual.sort().values, expected.flatten(1).sort().values, atol=1e-4)
    preprocessor.fit_statistics(images)
    assert preprocessor.denormalize_inputs(preprocessor(images)).equal(images)


@pytest.mark.parametrize("channels", [(8,), (4, 6)])
@pytest.mark.parametrize(
    "image_shapes", [{"pixels": (64, 64, 3)}, {"a": (9, 5, 1), "b": (4, 4, 2)}]
)
def test_reconstruction_loss_is_squared_error_less_a_constant(channels, image_shapes):
    torch.manual_seed(0)
    spec = mbrl.Spec((), ("push",)).with_images(image_shapes)
    preprocessor = build_preprocessor(spec, LatentSettings(channels=channels, resolution=32))
    decoder, latents = preprocessor.build_decoder(5), torch.randn(3, 2, 5)
    inputs = torch.randn(3, 2, preprocessor.size)
    sizes = [32 * 32 * shape[2] for shape in image_shapes.values()]

    def average_parts(values):
        return torch.stack([part.mean() for part in values.split(sizes, dim=-1)]).mean()

    squared_error = average_parts((decoder(latents) - inputs).square())
    loss = preprocessor.compute_loss(decoder, latents, inputs)
    torch.testing.assert_close(loss + average_parts(inputs.square()), squared_error)
    error = preprocessor.compute_error(decoder(latents), inputs)
    torch.testing.assert_close(error.mean(), squared_error)
    parameters = [*decoder.parameters()]
    torch.testing.assert_close(
        torch.autograd.grad(loss, parameters), torch.autograd.grad(squared_error, parameters)
    )


def test_blur_is_a_gaussian_filter():
    image = make_images(64, 64, 3)
    preprocessor = ImagePreprocessor((4,), 64, blur=2)
    actual = preprocessor.denormalize_inputs(preprocessor(image)).numpy()
    expected = gaussian_filter(image.numpy().astype(float), (2, 2, 0))
    assert actual[8:-8, 8:-8] == pytest.approx(expected[8:-8, 8:-8], abs=0.6)


def test_blur_scales_with_each_side_of_the_image():
    image = make_images(64, 64, 3)
    enlarged = image.repeat_interleave(2, dim=0).repeat_interleave(3, dim=1)
    expected = ImagePreprocessor((4,), 16, blur=3)(image)
    actual = ImagePreprocessor((4,), 16, blur=3, shape=(128, 192, 3))(enlarged)
    torch.testing.assert_close(actual, expected, atol=0.01, rtol=0)


@settings(max_examples=25, derandomize=True)
@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 16), st.sampled_from([0, 3]))
def test_uniform_images_of_any_shape_are_reconstructed(height, width, channel_count, blur):
    images = make_images(2, 1, 1, channel_count).expand(-1, height, width, -1)
    preprocessor = ImagePreprocessor((4, 4), 16, blur, (height, width, channel_count))
    preprocessor.fit_statistics(images)
    inputs = preprocessor(images)
    assert inputs.shape == (2, 16 * 16 * channel_count)
    assert preprocessor.denormalize_inputs(inputs).equal(images)


def test_vector_preprocessor_is_invertible_with_angles_and_constants():
    states = torch.tensor([[3.0, 7, 1], [-3.0, 7, 2], [0.5, 7, 4]])
    preprocessor = VectorPreprocessor(mbrl.Spec(("a", "b", "c"), ("push",), angles=(0,)))
    preprocessor.fit_statistics(states)
    assert torch.allclose(preprocessor.denormalize_inputs(preprocessor(states)), states, atol=1e-5)


def test_cached_features_follow_new_episodes_and_differ_by_settings():
    first, second = (mbrl.Episode(x.numpy(), np.zeros((2, 1))) for x in make_images(2, 3, 8, 8, 1))
    buffer = ReplayBuffer([first])
    preprocessors = [ImagePreprocessor((4,), 8, blur, (8, 8, 1)) for blur in (4, 16)]
    for preprocessor in preprocessors:
        preprocessor.load_features(buffer)
    buffer.append(second)
    for preprocessor in preprocessors:
        expected = preprocessor.extract_features(buffer.observations)
        torch.testing.assert_close(preprocessor.load_features(buffer), expected)


def test_slow_features_select_position_over_velocity_noise_and_constants():
    rng = np.random.default_rng(0)
    velocities = rng.normal(size=(20, 200))
    parts = (velocities.cumsum(1), velocities, rng.normal(size=(20, 200)), rng.normal(size=(20, 1)))
    mixing = torch.tensor(rng.normal(size=(4, 4))).float()
    sources = torch.tensor(np.stack(np.broadcast_arrays(*parts), axis=-1)).flatten(0, 1).float()
    embedding = SlowFeatures(4)
    embedding.fit(sources @ mixing, np.full(20, 200))
    displacements = embedding(sources.std(0).diag() @ mixing) - embedding(torch.zeros(4))
    position_distance, *other_distances = displacements.norm(dim=1)
    assert position_distance > 5 * max(other_distances)
