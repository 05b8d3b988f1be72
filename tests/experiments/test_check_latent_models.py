"""`check` and its figures for users' latent models, on images whose brightness is the state."""

import numpy as np
import pytest
import torch

import mbrl
from mbrl.experiments import check
from mbrl.experiments.diagnostics.figures import plot_contact_sheet, plot_predictions

STEPS = np.arange(1, 5)
IMAGE_SHAPE = (5, 7, 3)
ACTIONS = np.random.default_rng(0).integers(-5, 6, (2, 30, 1)).astype(float)
LEVELS = 120 + np.insert(ACTIONS[..., 0].cumsum(1), 0, 0, axis=1)


def make_images(levels, shape=IMAGE_SHAPE):
    return np.broadcast_to(levels[:, None, None, None], (len(levels), *shape)).astype(np.uint8)


def make_dict_observations(levels):
    return {
        "front": make_images(levels),
        "depth": make_images(255 - levels, (9, 4, 1)),
        "vector": np.stack([levels, -levels], axis=1),
    }


def make_episodes(observe=make_images, has_rewards=False):
    """Return episodes in which each action is added to the brightness, which is the reward."""
    return mbrl.Episodes(
        mbrl.Episode(observe(levels), actions, levels[1:] if has_rewards else None)
        for levels, actions in zip(LEVELS, ACTIONS, strict=True)
    )


class BrightnessModel(mbrl.Model):
    """Implements only `embed` and `step`, and overestimates each change by 0.5."""

    def embed(self, observation):
        images = observation["front"] if isinstance(observation, dict) else observation
        return images.float().mean((1, 2))

    def step(self, state, action, noise):
        latent = state + action + 0.5
        return mbrl.Step(latent, latent)


class RewardModel(BrightnessModel):
    provides = frozenset({"rewards"})

    def step(self, state, action, noise):
        step = super().step(state, action, noise)
        return step._replace(reward=step.observation[:, 0] - 2)


class DecoderModel(BrightnessModel):
    def reconstruct(self, codes):
        return codes[..., None, None, :].expand(*codes.shape[:-1], *IMAGE_SHAPE)


@pytest.mark.parametrize("observe", [make_images, make_dict_observations])
def test_embedding_error_is_compared_with_no_change_baseline(observe):
    result = check(BrightnessModel(), data=make_episodes(observe), horizon=4)
    metrics = result.trust
    assert metrics.spec.observation_names == ("embedding",)
    assert metrics.error[:, 0] == pytest.approx(0.5 * STEPS)
    assert metrics.bias[:, 0] == pytest.approx(0.5 * STEPS)
    # There are few enough transitions for each to be a start.
    changes = [LEVELS[:, step:] - LEVELS[:, :-step] for step in STEPS]
    assert metrics.baseline[:, 0] == pytest.approx([np.sqrt(np.mean(x**2)) for x in changes])
    assert metrics.scale[0] == pytest.approx(LEVELS.std(), rel=0.05)
    assert metrics.steps == 4
    assert metrics.figures == ["error", "fans"]


@pytest.mark.parametrize("has_rewards", [False, True])
def test_reward_error_is_reported_if_episodes_have_rewards(has_rewards):
    metrics = check(RewardModel(), data=make_episodes(has_rewards=has_rewards), horizon=4).trust
    assert metrics.spec.observation_names == (("reward",) if has_rewards else ()) + ("embedding",)
    if has_rewards:
        assert metrics.bias[:, 0] == pytest.approx(0.5 * STEPS - 2)
        assert metrics.baseline[:, 0] == pytest.approx(metrics.baseline[:, 1], rel=0.05)


def test_stochastic_latents_are_averaged_over_particles():
    class NoisyModel(BrightnessModel):
        noise_dim, particles = 1, 100

        def step(self, state, action, noise):
            return super().step(state + noise, action, None)

    metrics = check(NoisyModel(), data=make_episodes(), horizon=1).trust
    assert metrics.bias[0, 0] == pytest.approx(0.5, abs=0.3)


def test_model_that_decodes_images_is_compared_in_pixels(tmp_path):
    class ImageModel(mbrl.Model):
        start, step, decode = BrightnessModel.embed, BrightnessModel.step, DecoderModel.reconstruct

    metrics = check(ImageModel(), data=make_episodes(), horizon=4, out=tmp_path).trust
    assert metrics.spec.observation_names == ("pixels",)
    assert metrics.error[:, 0] == pytest.approx(0.5 * STEPS)
    assert sorted(path.name for path in tmp_path.glob("*.png")) == ["error.png", "film.png"]


def test_model_that_decodes_vectors_is_compared_by_feature():
    class VectorModel(mbrl.Model):
        def start(self, observation):
            return observation["vector"]

        def step(self, state, action, noise):
            return mbrl.Step(state + action, state + action)

    metrics = check(VectorModel(), data=make_episodes(make_dict_observations), horizon=1).trust
    assert metrics.error[0] == pytest.approx([0, 2 * np.sqrt(np.mean(ACTIONS**2))])


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"embed": lambda _, x: x.float().mean((1, 2, 3))}, "float32 [23, G]"),
        ({"embed": lambda _, x: x.long().sum((1, 2))}, "torch.int64 [23, 3]"),
        ({"embed": lambda _, x: x.floor_divide_(2).float().mean((1, 2))}, "in place"),
        ({"embed": lambda _, x: x.float().mean((1, 2)) - x.float().mean()}, "leak"),
        ({"embed": lambda _, x: x.float().mean((1, 2)) + torch.rand(len(x), 3)}, "eval()"),
        ({"embed": lambda _, x: (x.float().mean((1, 2)) - 999).sqrt()}, "NaN"),
        ({"embed": lambda _, x: x.float().view(len(x), 64 * 64)}, "uint8 [B, 5, 7, 3]"),
        ({"observe": lambda _, s, a, x: s + s.mean(0)}, "leak"),
        ({"step": lambda _, s, a, noise: mbrl.Step(s.add_(a), s)}, "in place"),
        ({"decode": lambda _, latents: latents[..., :2]}, "[11, 1, 23, 1, 3]"),
    ],
)
def test_contract_checks_name_the_model_and_the_fault(members, message):
    result = check(type("FaultyModel", (BrightnessModel,), members)(), data=make_episodes())
    assert any(message in problem and "FaultyModel" in problem for problem in result.problems)
    assert result.trust is None


def test_exception_is_reported_with_the_shapes_of_a_dict_observation():
    result = check(lambda s, a: s + a, data=make_episodes(make_dict_observations))
    assert "'depth': uint8 [B, 9, 4, 1], 'vector': float32 [B, 2]}" in str(result)
    assert "must implement embed" in str(result)


def get_frame_rows(figure):
    """Return the first channel of the top left pixel of each frame, for each row of frames."""
    column_count = len(figure.axes[0].get_xticks())
    rows = [image.get_array()[0, :, 0] for image in figure.axes[0].images]
    return np.array([row[:: len(row) // column_count] for row in rows], int)


def test_plot_predictions_shows_reconstructed_below_actual_frames():
    rows = get_frame_rows(plot_predictions(DecoderModel(), make_episodes(), horizon=4))
    assert rows[0].tolist() == LEVELS[0, :5].tolist()
    assert (rows[1::2] - rows[::2]).tolist() == [[0, 0, 1, 1, 2]] * 3


def test_plot_predictions_shows_embedding_without_a_decoder():
    panel = plot_predictions(BrightnessModel(), make_episodes(), horizon=4).axes[0]
    actual, predicted = (line.get_ydata() for line in panel.lines[:2])
    assert panel.get_title() == "embedding[0]"
    assert actual == pytest.approx(LEVELS[0, :5])
    assert predicted - actual == pytest.approx([0, *0.5 * STEPS])


def test_contact_sheet_has_a_row_for_each_image_of_each_episode():
    rows = get_frame_rows(plot_contact_sheet("title", make_episodes(make_dict_observations)))
    assert rows[::2, [0, -1]].tolist() == LEVELS[:, [0, -1]].tolist()
    assert (rows[::2] + rows[1::2] == 255).all()
