import hypothesis
import pytest
import torch

from mbrl.tasks.rendering import choose_backend

hypothesis.settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True)
hypothesis.settings.load_profile("quick")
choose_backend()


@pytest.fixture(autouse=True, scope="session")
def use_one_thread():
    """The tests' tensors are small, and a second thread only waits on a busy machine."""
    torch.set_num_threads(1)
