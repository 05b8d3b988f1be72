import numpy as np
import pytest
import torch
from hypothesis import given, strategies

import mbrl
from mbrl.models import ReplayBuffer
from mbrl.models.common.filtering import filter_episodes

CPU = torch.device("cpu")
LENGTHS = strategies.lists(strategies.integers(1, 9), min_size=1, max_size=6)


def make_episode(index, length):
    """Return an episode whose observation and action at time t are both 100 * index + t."""
    values = 100.0 * index + np.arange(length + 1)[:, None]
    images = np.broadcast_to(np.uint8(index), (length + 1, 2, 2, 1))
    return mbrl.Episode({"camera": images, "vector": values}, values[:-1], -values[:-1, 0], True)


@given(LENGTHS)
def test_growing_buffer_holds_every_transition_in_order(lengths):
    buffer = ReplayBuffer(spec=mbrl.Episodes([make_episode(0, 1)]).spec)
    expected = []
    for index, length in enumerate(lengths):
        for time in range(length):
            (buffer.extend_last if time else buffer.append)(make_episode(index, time + 1))
            expected.append(100 * index + time)
            transitions = buffer.get_transitions()
            assert transitions.vectors[:, 0].tolist() == expected
            assert (transitions.next_vectors - 1).equal(transitions.actions)
            assert transitions.terminations.sum() == index + 1
    assert buffer.lengths.tolist() == lengths


def test_buffer_extracts_each_episode_once():
    buffer, extracted_lengths = ReplayBuffer([make_episode(0, 2)]), []

    def extract_rows(episode):
        extracted_lengths.append(len(episode))
        return episode.actions

    for length in (3, 4):
        buffer.get_column("probe", extract_rows)
        buffer.append(make_episode(1, length))
    assert len(buffer.get_column("probe", extract_rows)) == 9
    assert extracted_lengths == [2, 3, 4]


@given(LENGTHS, strategies.integers(1, 5))
def test_sequences_stay_inside_one_episode(lengths, length):
    buffer = ReplayBuffer(map(make_episode, range(len(lengths)), lengths, strict=True))
    indices = buffer.sample_sequence_indices(50, length, np.random.default_rng(0))
    batch = buffer.gather_sequences(*indices)
    vectors = batch.observations["vector"][..., 0]
    assert (vectors.diff(dim=0) == batch.is_valid).all()
    assert (batch.observations["camera"][..., 0, 0, 0] == vectors // 100).all()
    assert (batch.actions[..., 0] == vectors[:-1])[batch.is_valid].all()


@pytest.mark.parametrize("memory_length", [1, None])
def test_filtered_states_follow_each_episode_from_its_start(memory_length):
    class PreviousAction(mbrl.Model):
        def start(self, observation):
            return observation, torch.full_like(observation, -1)

        def observe(self, state, action, observation):
            return observation, action

    PreviousAction.memory_length = memory_length
    episodes = [make_episode(index, length) for index, length in enumerate([2, 1, 3])]
    episodes = mbrl.Episodes(mbrl.Episode(x.vectors, x.actions) for x in episodes)
    observations, previous_actions = filter_episodes(PreviousAction(), episodes, CPU)
    assert observations[:, 0].tolist() == [0, 1, 100, 200, 201, 202]
    assert previous_actions[:, 0].tolist() == [-1, 0, -1, -1, 200, 201]
