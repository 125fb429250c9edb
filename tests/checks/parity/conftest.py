import shlex
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest

from fixtures.parity import DIGITS_SAMPLES, HostNpu, sim_board, subject_of
from fixtures.sim import DIGITS
from pytest_npu.model import Model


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


@pytest.fixture
def fake(tmp_path):
    """A subject with no board, for errors that no simulated NPU makes. See ``HostNpu``."""
    with ExitStack() as stack:

        def fake(model=DIGITS, change=None, **fields):
            executor = HostNpu(model if isinstance(model, Model) else Model.load(model), change)
            return replace(subject_of(stack.enter_context(executor), tmp_path / "fake"), **fields)

        yield fake


@pytest.fixture
def reproduce(boards):
    """Run a reproducer's script on a simulated board."""

    def reproduce(culprit, *arguments, board="sim-imx95"):
        command = ["python3", str(culprit.reproducer.with_name("run.py")), *arguments]
        return boards(board).link.run(shlex.join(command), timeout=120)

    return reproduce


@pytest.fixture(scope="session")
def digits():
    with np.load(DIGITS_SAMPLES) as samples:
        return samples["x"], samples["y"]
