from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest

from fixtures.parity import DIGITS_SAMPLES, sim_board
from fixtures.sim import DIGITS


@pytest.fixture(scope="module")
def boards(tmp_path_factory):
    with ExitStack() as stack:
        opened = {}

        def board(name):
            if name not in opened:
                opened[name] = stack.enter_context(sim_board(name, tmp_path_factory.mktemp("out")))
            return opened[name]

        yield board


@pytest.fixture
def load(boards, tmp_path):
    """Load a model on a simulated board, with these faults from now on."""
    loaded = []

    def load(model=DIGITS, *faults, board="sim-imx95", **options):
        held = boards(board)
        held.settings = replace(held.settings, artifacts=tmp_path / "artifacts")
        held.control.set_faults(faults)
        held.begin()
        loaded.append(held.interpreter(model, **options))
        return loaded[-1]

    yield load
    for npu in loaded:
        npu.close()


@pytest.fixture(scope="session")
def digits():
    with np.load(DIGITS_SAMPLES) as samples:
        return samples["x"], samples["y"]
