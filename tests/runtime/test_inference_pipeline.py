import itertools
import threading

import numpy as np
import pytest

from fixtures.agent import doubler, opened
from pytest_npu.errors import RuntimeCrash, UsageError
from pytest_npu.model import Model
from pytest_npu.model.tflite.build import GraphBuilder
from pytest_npu.runtime import LoadOptions
from pytest_npu.runtime.transport.model_channel import ModelChannel


def sample(value, shape=(1, 4)):
    return np.full(shape, value, np.float32)


@pytest.fixture
def requests(monkeypatch):
    sent, send = [], ModelChannel.send
    monkeypatch.setattr(
        ModelChannel, "send", lambda self, data: sent.append(data) or send(self, data)
    )
    return sent


def test_an_applications_loop_costs_one_request_for_each_inference(agent, requests):
    with opened(agent) as interpreter:
        interpreter.on_inference = lambda inference: None
        requests.clear()
        for value in range(3):
            interpreter.set_tensor(interpreter.get_input_details()[0]["index"], sample(value))
            interpreter.invoke()
            output = interpreter.get_output_details()[0]["index"]
            assert interpreter.get_tensor(output)[0, 0] == 2 * value
        interpreter.tensor(0)()[0] = 7
        interpreter.invoke()
        assert interpreter.tensor(output)()[0, 0] == 14
    assert len(requests) == interpreter.invocations == 4


def test_run_counts_its_inputs(agent):
    with opened(agent) as interpreter, pytest.raises(UsageError, match="1 input, but was given 2"):
        interpreter.run(sample(1), sample(2))


def test_run_many_takes_each_form_of_sample(agent):
    samples = [sample(1), (sample(2),), [sample(3)], {"x": sample(4)}]
    with opened(agent) as interpreter:
        assert [outputs[0][0, 0] for outputs in interpreter.run_many(samples)] == [2, 4, 6, 8]
        assert list(interpreter.run_many([])) == []
        with pytest.raises(UsageError, match=r"inputs are \['x'\], not \['y'\]"):
            list(interpreter.run_many([{"y": sample(1)}]))


def test_run_many_sends_ahead_but_not_without_end(agent):
    taken = itertools.count()
    with opened(agent, invoke="calls == 2 and time.sleep(1)") as interpreter:
        results = interpreter.run_many(sample(next(taken)) for _ in itertools.count())
        assert [next(results)[0][0, 0] for _ in range(2)] == [0, 2]
        assert 3 < next(taken) < 300


def test_run_many_streams_more_than_the_pipes_hold_from_a_reused_buffer(agent):
    def samples(buffer):
        for value in range(30):
            buffer[...] = value
            yield buffer

    shape = (512, 1024)
    with opened(agent, doubler(shape)) as interpreter:
        for value, (output,) in enumerate(interpreter.run_many(samples(sample(0, shape)))):
            assert (output == 2 * value).all()
    assert interpreter.invocations == 30


def test_other_calls_may_come_between_the_results_of_run_many(agent):
    with opened(agent) as interpreter:
        for value, (output,) in enumerate(interpreter.run_many(map(sample, range(20)))):
            assert output[0, 0] == 2 * value
            assert interpreter.run(sample(-value))[0][0, 0] == -2 * value
        abandoned = interpreter.run_many(map(sample, range(50)))
        next(abandoned), next(abandoned)
        interpreter.set_tensor(0, sample(100))
        interpreter.invoke()
        assert interpreter.get_tensor(1)[0, 0] == 200


def failing_source():
    yield from map(sample, range(5))
    raise OSError("camera unplugged")


@pytest.mark.parametrize(
    ("samples", "invoke", "error"),
    [
        (failing_source, "", OSError),
        (lambda: [*map(sample, range(5)), sample(0, (2, 2)), sample(6)], "", ValueError),
        (lambda: map(sample, range(50)), "calls == 6 and os.abort()", RuntimeCrash),
        (lambda: map(sample, range(50)), "if calls == 6: raise RuntimeError", RuntimeError),
    ],
)
def test_results_before_an_error_are_not_lost(agent, samples, invoke, error):
    got = []
    with opened(agent, invoke=invoke) as interpreter, pytest.raises(error):
        got.extend(outputs[0][0, 0] for outputs in interpreter.run_many(samples()))
    assert got == [0, 2, 4, 6, 8]


def test_the_hook_sees_what_each_inference_was_given(agent):
    seen = []
    with opened(agent) as interpreter:
        interpreter.set_tensor(0, sample(1))
        interpreter.allocate_tensors()  # The host forgets the input; the board does not.
        interpreter.on_inference = seen.append
        interpreter.invoke()
        interpreter.run(sample(2))[0][...] = -1
        interpreter.invoke()
        list(interpreter.run_many(map(sample, (3, 4, 5))))
    assert [each.inputs[0][0, 0] for each in seen] == [1, 2, 2, 3, 4, 5]
    assert [each.outputs[0][0, 0] for each in seen] == [2, 4, 4, 6, 8, 10]
    assert [each.fresh for each in seen] == [True] + 5 * [False]


def test_the_hook_sees_signatures_in_the_models_order(agent, public_model):
    model, seen = Model.load(public_model("lyra_quantizer")), []
    with agent.open(model) as interpreter:
        interpreter.on_inference = seen.append
        runner = interpreter.get_signature_runner("encode")
        inputs = {n: np.ones(t["shape"], t["dtype"]) for n, t in runner.get_input_details().items()}
        outputs = runner(**inputs)
    (inference,), signature = seen, model.signatures["encode"]
    assert inference.signature == "encode"
    np.testing.assert_equal(inference.inputs, [inputs[name] for name in signature.inputs])
    np.testing.assert_equal(inference.outputs, [outputs[name] for name in signature.outputs])


@pytest.mark.parametrize("name", ["okay_nabu_v2", "mnist_lstm_int8"])
def test_reset_state_starts_again(agent, public_model, name):
    from pytest_npu.model.tflite.edit import expose

    model = Model.load(public_model(name))
    graph, seen = model.subgraphs[0], []
    # The last layers saturate, and would hide the state.
    deep = [op for op in graph.operators if op.name == "FULLY_CONNECTED"][-1].inputs[0]
    with opened(agent, expose(model, [deep])) as interpreter:
        interpreter.on_inference = seen.append
        (tensor,) = interpreter.get_input_details()
        x = np.random.default_rng(0).integers(-128, 0, tensor["shape"]).astype(tensor["dtype"])
        first, second = interpreter.run(x)[-1], interpreter.run(x)[-1]
        interpreter.reset_state()
        assert (interpreter.run(x)[-1] == first).all() and (first != second).any()
        interpreter.reset_all_variables()
        was_reset = (interpreter.run(x)[-1] == first).all()
    assert [each.fresh for each in seen] == [True, False, True, was_reset]


def test_each_inference_is_timed_on_the_board(agent):
    with opened(agent, invoke="time.sleep(0.5 if calls <= 2 else 0.002)") as interpreter:
        times = interpreter.time_invokes(11)
    assert len(times) == interpreter.invocations == 11
    assert 2 <= min(times) < 500 <= times[0] == interpreter.first_ms


@pytest.mark.parametrize(("batch", "lost"), [(1, 0), (2, 0), (3, 1)])
def test_a_partition_that_xnnpack_takes_over_after_a_resize_is_lost(agent, batch, lost):
    graph = GraphBuilder()
    x = graph.input((1, 4), "int8", scale=0.5)
    model = graph.build(graph.op("ADD", [x, x]))
    with agent.open(model, LoadOptions("static", {"batch": 2})) as interpreter:
        assert [node["op_name"] for node in interpreter.nodes] == ["ADD", "DELEGATE"]
        interpreter.allocate_tensors()
        assert interpreter.partitions_lost == 0
        interpreter.resize_tensor_input(x, [batch, 4])
        interpreter.allocate_tensors()
        assert interpreter.run(np.ones((batch, 4), np.int8))[0].shape == (batch, 4)
        assert interpreter.partitions_lost == lost


def test_xnnpack_is_not_among_the_nodes(agent):
    with opened(agent) as interpreter:
        assert [node["op_name"] for node in interpreter.nodes] == ["ADD"]
        assert interpreter._get_ops_details()[-1]["op_name"] == "DELEGATE"


@pytest.mark.parametrize("kernels", ["reference", "builtin"])
def test_other_kernels_leave_xnnpack_out(agent, kernels):
    with agent.open(doubler(), LoadOptions(kernels=kernels)) as interpreter:
        interpreter.allocate_tensors()
        assert [node["op_name"] for node in interpreter._get_ops_details()] == ["ADD"]


def test_threads_may_each_use_an_interpreter(agent):
    totals = {}

    def work(value):
        with opened(agent) as interpreter:
            totals[value] = sum(interpreter.run(sample(value))[0][0, 0] for _ in range(50))

    threads = [threading.Thread(target=work, args=[value]) for value in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert totals == {value: 100 * value for value in range(4)}


@pytest.mark.parametrize(
    "options",
    [
        {"num_threads": 0},
        {"num_threads": "2"},
        {"kernels": "fast"},
        {"env": ["A=1"]},
        {"env": {"A=B": "1"}},
        {"env": {"A": "\x00"}},
        {"delegate_options": "a=1"},
    ],
)
def test_wrong_options_are_named(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        LoadOptions(**options)
