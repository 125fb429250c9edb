import numpy as np
import pytest

from fixtures.agent import doubler, opened
from fixtures.executor import FakeExecutor
from pytest_npu.model import Model
from pytest_npu.model.tflite.build import GraphBuilder
from pytest_npu.runtime import LoadOptions
from pytest_npu.runtime.executor import open_on_host


@pytest.fixture(params=["host", "fake"])
def executor(request):
    """The fake keeps the same contract as a real one."""
    real = request.param == "host"
    with open_on_host(doubler()) if real else FakeExecutor(doubler(), lambda x: x + x) as executor:
        yield executor
    assert executor.closed


def rows(count, value):
    return np.full((count, 4), value, np.float32)


def test_feeds_of_any_shape_run_in_order(executor):
    inputs, heard = [rows(1, 1), rows(3, 2), rows(3, 3), rows(2, 4)], []
    executor.on_inference = heard.append
    results = list(executor.run_feeds({0: x} for x in inputs))
    np.testing.assert_equal(results, [{1: 2 * x} for x in inputs])
    np.testing.assert_equal([each.inputs for each in heard], [[x] for x in inputs])
    assert executor.input_shapes() == {0: (2, 4)}
    assert len(executor.time_invokes(3)) == 3
    assert (executor.invocations, len(heard)) == (7, 4) and executor.first_ms > 0


def test_inputs_can_be_kept_and_put_back(executor):
    assert executor.inputs_set() == {}
    executor.set_feed({0: rows(1, 5)})
    kept = executor.inputs_set()
    list(executor.run_feeds([{0: rows(1, 9)}]))
    executor.set_feed(kept)
    np.testing.assert_equal(list(executor.run_feeds([{}])), [{1: rows(1, 10)}])


def test_a_signature_is_fed_by_tensor_index(agent, public_model):
    model = Model.load(public_model("lyra_quantizer"))
    signature = model.signatures["encode"]
    with opened(agent, model) as executor:
        runner = executor.get_signature_runner("encode")
        named = {n: np.ones(t["shape"], t["dtype"]) for n, t in runner.get_input_details().items()}
        (got,) = executor.run_feeds([{signature.inputs[n]: named[n] for n in named}], "encode")
        np.testing.assert_equal(got, {signature.outputs[n]: v for n, v in runner(**named).items()})


def test_placement_lists_the_delegates_operators_and_not_xnnpacks(agent):
    graph = GraphBuilder()
    x = graph.input((1, 4), "int8", scale=0.5)
    model = graph.build(graph.op("ADD", [x, x]))
    with agent.open(model, LoadOptions("static", {"batch": 2})) as npu, opened(agent) as cpu:
        assert (npu.placement, cpu.placement) == ([[0]], [])
