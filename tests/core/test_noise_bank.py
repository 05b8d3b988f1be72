"""The distribution of presampled planner noise."""

import numpy as np
import pytest
import scipy.signal
import torch

from mbrl.control.noise_bank import NoiseBank
from mbrl.planners import ICEM

CPU = torch.device("cpu")


def sample_noise(planner):
    bank = NoiseBank(planner, 2, 3, 0, CPU)
    return bank.get_noise(2000, bank.sample_offsets(np.random.default_rng(0))[0]).numpy()


@pytest.mark.parametrize("beta", [0, 0.25, 1, 2.5])
def test_noise_has_spectral_exponent_beta(beta):
    frequency, power = scipy.signal.periodogram(sample_noise(ICEM(horizon=64, beta=beta)), axis=2)
    slope, _ = np.polyfit(np.log(frequency[1:-1]), np.log(power.mean((0, 1, 3))[1:-1]), 1)
    assert slope == pytest.approx(-beta, abs=0.03)


@pytest.mark.parametrize("horizon", [1, 2, 3, 12])
def test_noise_has_unit_variance_and_independent_action_dimensions(horizon):
    noise = sample_noise(ICEM(horizon=horizon, beta=2))
    assert noise.std() == pytest.approx(1, abs=0.03)
    assert abs(np.corrcoef(noise[..., 0].ravel(), noise[..., 1].ravel())[0, 1]) < 0.05


def test_sampling_in_blocks_fills_the_bank(monkeypatch):
    monkeypatch.setattr("mbrl.control.noise_bank._MAX_BLOCK_ELEMENT_COUNT", 4000)
    sequences = NoiseBank(ICEM(horizon=8, population=900), 1, 1, 0, CPU).sequences
    assert [block.std() for block in sequences.chunk(5, dim=1)] == pytest.approx([1] * 5, abs=0.1)
    assert len(sequences.unique(dim=1).T) == sequences.shape[1] > 1800
