"""Threads that share one connection to the agent."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fixtures.agent import doubler, opened, start
from fixtures.processes import eventually
from pytest_npu.errors import LinkLost
from pytest_npu.runtime.transport import connection

X = np.ones((1, 4), np.float32)


def test_a_heartbeat_counts_for_every_thread_that_waits(tmp_path):
    with start(tmp_path, silence_timeout=2.5) as agent, ThreadPoolExecutor(8) as pool:
        slow = [opened(agent, invoke="time.sleep(4)") for _ in range(8)]
        assert list(pool.map(lambda one: one.run(X)[0][0, 0], slow)) == [2] * 8


def test_every_thread_learns_of_a_silent_board(tmp_path):
    with start(tmp_path) as agent, ThreadPoolExecutor(4) as pool:
        interpreters = [opened(agent, load="print(os.getppid())") for _ in range(4)]
        os.kill(int(interpreters[0].output.split()[0]), signal.SIGSTOP)
        agent.connection.silence_timeout = 0.5
        for call in [pool.submit(one.run, X) for one in interpreters]:
            with pytest.raises(LinkLost, match=r"silent for 0\.5 s"):
                call.result(60)


@pytest.mark.parametrize("size", [4, 1 << 19], ids=["small", "more than a pipe holds"])
def test_a_thread_that_waits_holds_no_other_up(tmp_path, monkeypatch, size):
    # With no heartbeat and no end to a poll, a call that had to wait for either would hang.
    monkeypatch.setattr(connection, "_POLL_SECONDS", 600)
    never = "import signal; signal.setitimer = lambda *_: None"
    started = tmp_path / "started"
    with start(tmp_path, env=[f"AT_IMPORT={never}"], silence_timeout=600) as agent:
        slow = opened(agent, invoke=f"open({str(started)!r}, 'w'); time.sleep(600)")
        quick, results = opened(agent, doubler((1, size))), []

        def wait():
            with pytest.raises(LinkLost, match="it was closed"):
                slow.run(X)

        def work():
            results.extend(quick.run(np.ones((1, size), np.float32))[0][0, -1] for _ in range(5))

        waiter, worker = (threading.Thread(target=job, daemon=True) for job in (wait, work))
        waiter.start()
        assert eventually(started.exists)
        time.sleep(0.1)
        worker.start()
        worker.join(20)
        if worker.is_alive():
            agent.connection.process.terminate()
        assert results == [2] * 5
    waiter.join(20)
    assert not waiter.is_alive()
