import json

import numpy as np
import pytest

from fixtures.agent import doubler, opened, start
from fixtures.executor import FakeExecutor
from pytest_npu.checks.latency import Latency, judge_latency, measure_latency
from pytest_npu.errors import CheckFailed, RuntimeCrash, UsageError
from pytest_npu.model import Model


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    with start(tmp_path_factory.mktemp("board"), silence_timeout=120) as agent:
        yield agent


def taking(first, warm, later):
    """Stops the board's clock, and moves it by these milliseconds at each inference."""
    return {
        "load": "now = 0; time.perf_counter = lambda: now",
        "invoke": f"now += ({first} if calls == 1 else {warm} if calls <= 4 else {later}) / 1000",
    }


def test_the_first_inference_and_the_warm_up_are_kept_apart(agent):
    cpu = opened(agent, **taking(50, 50, 40))
    with opened(agent, **taking(9000, 30, 10)) as npu:
        latency = measure_latency(npu, lambda: cpu)
        again = measure_latency(npu, None, runs=7, warmup=0)
    figures = (latency.first_ms, latency.median_ms, latency.p99_ms, latency.cpu_median_ms)
    assert figures == pytest.approx((9000, 10, 10, 40))
    assert latency.summary == "10 ms, 4.0x CPU" and cpu.closed
    assert (again.first_ms, again.runs, again.speedup) == (latency.first_ms, 7, None)
    assert json.loads(json.dumps(latency.to_record()))["speedup"] == pytest.approx(4)


def test_any_executor_can_be_timed():
    seen, mine = [], np.full((1, 4), 3, np.float32)
    npu = FakeExecutor(doubler(), lambda x: seen.append(x) or x, ms=10)
    cpu = FakeExecutor(doubler(), lambda x: seen.append(x) or x, ms=50)
    npu.set_feed({0: mine})
    latency = measure_latency(npu, lambda: cpu, inputs={"x": mine + 1})
    assert (latency.median_ms, latency.runs, latency.speedup) == (10, 100, 5)
    np.testing.assert_equal(seen, [mine + 1, mine + 1])
    np.testing.assert_equal(npu.inputs_set(), {0: mine})
    assert npu.resets == 1 and cpu.closed and not npu.closed


def test_inputs_of_another_shape_do_not_resize_the_tests_model(agent):
    with opened(agent) as npu:
        with pytest.raises(ValueError, match="Dimension mismatch"):
            measure_latency(npu, None, inputs=np.ones((3, 4), np.float32))
        assert npu.input_shapes() == {0: (1, 4)}


def test_no_warm_up_still_leaves_the_first_inference_out(agent):
    with opened(agent, **taking(9000, 30, 10)) as npu:
        assert measure_latency(npu, None, runs=3, warmup=0).p99_ms == pytest.approx(30)


@pytest.mark.parametrize(("ms", "runs"), [(0.01, 200), (20, 50), (5000, 5)])
def test_slow_models_get_fewer_runs(agent, ms, runs):
    with opened(agent, **taking(ms, ms, ms)) as npu:
        assert measure_latency(npu, None).runs == runs


def test_the_tests_inputs_are_timed_on_both_and_put_back(agent):
    mine, other, seen = np.ones((3, 4), np.float32), np.zeros((3, 4), np.float32), []
    cpu = opened(agent)
    cpu.on_inference = seen.append
    with opened(agent) as npu:
        npu.resize_tensor_input(0, [3, 4])
        npu.allocate_tensors()
        npu.set_tensor(0, mine)
        measure_latency(npu, lambda: cpu, runs=1)
        measure_latency(npu, None, inputs=other, runs=1)
        npu.invoke()
        assert (npu.get_tensor(1) == 2).all()
    np.testing.assert_equal(seen[0].inputs, [mine])


def test_a_source_with_another_input_type_is_still_timed(agent):
    with opened(agent) as npu:
        assert (
            measure_latency(npu, lambda: opened(agent, doubler(dtype="int32")), runs=2).speedup > 0
        )


def test_timing_leaves_no_state_behind(agent, public_model):
    seen = []
    with opened(agent, Model.load(public_model("okay_nabu_v2"))) as npu:
        measure_latency(npu, None, runs=2)
        npu.on_inference = seen.append
        npu.invoke()
    assert seen[0].fresh


def test_a_cpu_that_fails_makes_the_speedup_unknown_which_meets_no_minimum(agent):
    with opened(agent) as npu:
        latency = measure_latency(npu, lambda: opened(agent, invoke="os.abort()"), runs=2)
    judge_latency(latency, max_ms=1e9)
    with pytest.raises(CheckFailed, match=r"(?s)is unknown.*evidence-unavailable.*SIGABRT"):
        judge_latency(latency, min_speedup=0.001)


def test_an_npu_that_fails_while_timed_is_an_error(agent):
    with opened(agent, invoke="calls > 9 and os.abort()") as npu, pytest.raises(RuntimeCrash):
        measure_latency(npu, None, runs=20)


@pytest.mark.parametrize("wrong", [{"runs": 0}, {"runs": 2.5}, {"runs": True}, {"warmup": -1}])
def test_wrong_counts_are_named(wrong):
    with pytest.raises(UsageError, match=next(iter(wrong))):
        measure_latency(None, None, **wrong)


def test_the_figures_of_known_times():
    latency = Latency.of(7, [float(n) for n in range(200, 0, -1)])
    figures = (latency.min_ms, latency.median_ms, latency.p99_ms, latency.spread_ms)
    assert figures == (1, 100.5, 198, 99.5)


@pytest.mark.parametrize(
    ("limits", "told"),
    [
        ({"max_ms": 10}, r"is 10\.001 ms; at most 10 ms"),
        ({"min_speedup": 2}, r"is 1\.9998; at least 2 is"),
        ({"max_ms": 1, "min_speedup": 5}, r"(?s)is 10 ms; at most 1 ms.*is 2; at least 5"),
    ],
)
def test_a_missed_limit_fails_and_never_reads_as_met(limits, told):
    latency = Latency.of(50, [10.001], cpu_median_ms=20)
    judge_latency(latency, max_ms=10.001, min_speedup=1.9)
    with pytest.raises(CheckFailed, match=told) as caught:
        judge_latency(latency, **limits, rows=[("model", "m.tflite")])
    assert [finding.id for finding in caught.value.findings] == ["too-slow"]
    assert "m.tflite" in str(caught.value)
