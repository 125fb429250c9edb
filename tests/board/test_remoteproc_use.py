"""Which remote processors a test has used, which decides whether their crash is its failure."""

import pytest

from fixtures.sim import simulated
from pytest_npu.board.remoteproc import Remoteproc, Scope

NPU = "neutron-rproc"


def test_taking_or_changing_a_processor_uses_it_and_looking_does_not():
    with simulated("sim-imx95") as control:
        link = control.bring_up()
        scope = Scope(lambda: link, lambda: ("", True))
        npu = Remoteproc(scope, NPU)
        (other,) = npu.others
        assert (other.state, scope.used) == ("offline", set())
        other.stop()
        assert scope.used == {other.name}
        scope.used.clear()
        assert npu[other.name].name in scope.used
        with pytest.raises(RuntimeError, match="read-only"):
            npu.start()
        assert scope.used == {other.name, NPU}
