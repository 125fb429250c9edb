"""A model's process that crashes, hangs or floods costs that model and nothing else."""

import gc
import os
import signal

import numpy as np
import pytest

from fixtures.agent import doubler, opened, running, start
from fixtures.processes import eventually
from pytest_npu.agent import codec
from pytest_npu.errors import BoardError, BoardTimeout, LinkLost, RuntimeCrash, UsageError
from pytest_npu.model.tflite.build import GraphBuilder
from pytest_npu.runtime import LoadOptions, host_agent
from pytest_npu.runtime.transport.connection import MAX_OUTPUT
from pytest_npu.runtime.transport.model_channel import ReplyTimeouts

X = np.ones((1, 4), np.float32)
PRINT_PID = "print(os.getpid(), os.getppid())"


def failures_of(interpreter):
    failures = []
    interpreter.on_failure = failures.append
    return failures


def pids(interpreter):
    return [int(word) for word in interpreter.output.splitlines()[0].split()]


@pytest.mark.parametrize(
    ("death", "told"),
    [
        ("ctypes.string_at(0)", "was killed by SIGSEGV"),
        ("os.abort()", "was killed by SIGABRT"),
        ("os.kill(os.getpid(), 9)", "(?s)SIGKILL.*memory"),
        ("os._exit(3)", "exited with status 3"),
        ("os._exit(0)", "exited during"),
        ("os.fork() or time.sleep(600); os.abort()", "SIGABRT"),
    ],
)
def test_a_crash_gives_the_signal_and_the_last_output(agent, death, told):
    last_words = "ctypes.CDLL(None).printf(b'unflushed words')"
    with opened(agent) as bystander, opened(agent, invoke=f"{last_words}; {death}") as victim:
        failures = failures_of(victim)
        with pytest.raises(RuntimeCrash, match=told) as caught:
            victim.run(X)
        assert "unflushed words" in str(caught.value)
        assert [finding.id for finding in caught.value.findings] == ["runtime-crash"]
        with pytest.raises(RuntimeCrash):
            victim.set_tensor(0, X)
        assert (victim.closed, len(failures), victim.invocations) == (True, 1, 0)
        assert bystander.run(X)[0][0, 0] == 2


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="needs a division that traps")
def test_a_model_that_crashes_the_hosts_runtime_spares_pytest():
    graph = GraphBuilder()
    x = graph.input((1,), "int32")
    # Dividing the most negative integer by -1 overflows, which traps on x86.
    model = graph.build(graph.op("FLOOR_MOD", [x, graph.constant([-1])]))
    with opened(host_agent(), model) as interpreter, pytest.raises(RuntimeCrash, match="SIGFPE"):
        interpreter.run(np.array([-(2**31)], np.int32))
    with opened(host_agent()) as interpreter:
        assert interpreter.run(X)[0][0, 0] == 2


def test_the_hosts_agent_is_shared_and_replaced_when_lost():
    first = host_agent()
    assert host_agent() is first
    first.close()
    assert host_agent() is not first and host_agent().alive


def test_errors_of_loading_carry_the_output(agent):
    with pytest.raises(RuntimeCrash, match="during loading") as caught:
        opened(agent, load="print('probing'); os.abort()")
    assert caught.value.output == "probing\n"
    with pytest.raises(BoardError, match=r"(?s)delegate /no/lib npu\.so.*No such file") as caught:
        agent.open(doubler(), LoadOptions("/no/lib npu.so"))
    assert isinstance(caught.value.output, str)


def test_on_failure_may_replace_the_error_and_is_not_told_of_misuse(agent):
    with opened(agent, invoke="raise RuntimeError('job failed')") as interpreter:
        heard = []
        interpreter.on_failure = lambda error: heard.append(1) or BoardError(f"explained: {error}")
        with pytest.raises(ValueError, match="Cannot set tensor"):
            interpreter.run(X.astype(np.int8))
        with pytest.raises(BoardError, match="explained: job failed"):
            interpreter.run(X)
        assert not interpreter.closed
    with pytest.raises(UsageError, match="is closed"):
        interpreter.run(X)
    assert len(heard) == 1


def test_only_the_first_inference_gets_the_long_deadline(tmp_path):
    hang = "time.sleep(1.5 if calls == 1 else 600)"
    with start(tmp_path) as agent:
        interpreter = opened(agent, load=PRINT_PID, invoke=f"print('job', calls); {hang}")
        interpreter._channel.timeouts = ReplyTimeouts(call=0.5, first=900)
        interpreter.run(X)
        with pytest.raises(BoardTimeout, match=r"(?s)0\.5 s of invoke.*job 2.*npu-timeout"):
            interpreter.run(X)
        assert eventually(lambda: not running(pids(interpreter)[0]))
        assert opened(agent).run(X)[0][0, 0] == 2


def test_heartbeats_tell_a_long_compile_from_a_dead_board(tmp_path):
    with start(tmp_path, silence_timeout=4) as agent:
        interpreter = opened(agent, load=PRINT_PID, invoke="calls == 1 and time.sleep(4.2)")
        interpreter.run(X)
        os.kill(pids(interpreter)[1], signal.SIGSTOP)
        agent.connection.silence_timeout = 0.5
        failures = failures_of(interpreter)
        with pytest.raises(LinkLost, match=r"silent for 0\.5 s"):
            interpreter.run(X)
        assert not agent.alive and interpreter.closed and len(failures) == 1
        with pytest.raises(LinkLost):
            opened(agent)
    assert eventually(lambda: not any(map(running, pids(interpreter))))


def test_an_interrupted_call_costs_only_its_model(agent):
    def interrupt(*_):
        raise KeyboardInterrupt

    previous = signal.signal(signal.SIGUSR1, interrupt)
    try:
        hang = f"time.sleep(0.3); os.kill({os.getpid()}, {signal.SIGUSR1:d}); time.sleep(600)"
        interpreter = opened(agent, load=PRINT_PID, invoke=hang)
        with pytest.raises(KeyboardInterrupt):
            interpreter.run(X)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    with pytest.raises(BoardError, match="interrupted"):
        interpreter.run(X)
    assert eventually(lambda: not running(pids(interpreter)[0]))
    assert opened(agent).run(X)[0][0, 0] == 2


def test_output_of_both_streams_arrives_with_its_call(agent):
    code = "os.write(1, b'out %d\\n' % calls); os.write(2, b'err \\xff\\n')"
    with opened(agent, invoke=code) as interpreter, opened(agent) as other:
        interpreter.take_output()
        for call in range(1, 200):
            interpreter.run(X)
            assert interpreter.take_output() == f"out {call}\nerr \ufffd\n"
        assert "out 1\n" in interpreter.output and "out 1" not in other.output


def test_a_flood_keeps_its_start_and_end_and_little_else(agent):
    flood = "print('first'); [os.write(1, b'noise ' * 10**5) for _ in range(200)]; print('last')"
    with opened(agent, invoke=flood) as interpreter:
        for _ in range(2):
            assert interpreter.run(X)[0][0, 0] == 2
            assert interpreter.output.endswith("last\n")
    assert "first" in interpreter.output and "bytes left out" in interpreter.output
    assert len(interpreter.output) < MAX_OUTPUT + 100


def test_a_flood_without_end_does_not_starve_the_replies(agent):
    with opened(agent, load="subprocess.Popen(['yes'])") as interpreter:
        assert [interpreter.run(X)[0][0, 0] for _ in range(20)] == [2] * 20


def test_a_driver_that_reads_its_input_cannot_eat_the_wire(agent):
    with opened(agent, invoke="assert os.read(0, 99) == b''") as interpreter:
        assert len(list(interpreter.run_many([X] * 20))) == 20


def test_closing_unloads_in_good_order_and_ends_what_the_model_started(agent):
    helper = "print(os.getpid(), subprocess.Popen(['sleep', '600']).pid)"
    interpreter = opened(agent, load=helper, unload="print('device released')")
    interpreter.close()
    interpreter.close()
    assert "device released" in interpreter.output
    assert eventually(lambda: not any(map(running, pids(interpreter))))


def test_a_crash_while_unloading_is_on_record(agent):
    interpreter = opened(agent, unload="os.abort()")
    interpreter.close()
    assert "While unloading, the runtime was killed by SIGABRT" in interpreter.output


def test_a_forgotten_interpreter_is_ended_by_the_next_load(agent):
    child, _ = pids(opened(agent, load=PRINT_PID))
    gc.collect()
    opened(agent).close()
    assert eventually(lambda: not running(child))


def test_loading_leaves_no_descriptor_behind(agent):
    with opened(agent, load=PRINT_PID) as interpreter:
        folders = [f"/proc/{pids(interpreter)[1]}/fd", "/proc/self/fd"]
        before = [len(os.listdir(folder)) for folder in folders]
        for _ in range(10):
            opened(agent).close()
        assert all(len(os.listdir(f)) <= n for f, n in zip(folders, before, strict=True))


def test_a_call_over_the_limit_is_refused_and_nothing_is_lost(agent, monkeypatch):
    big = np.ones((1, 1 << 19), np.float32)
    with opened(agent, doubler(big.shape)) as interpreter:
        with monkeypatch.context() as patch:
            patch.setattr(codec, "MAX_BODY", 1 << 20)
            with pytest.raises(ValueError, match="over the limit of 1 MiB"):
                interpreter.run(big)
        interpreter.invoke()
        assert (interpreter.get_tensor(1) == 2).all()
