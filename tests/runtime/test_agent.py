"""Starting the agent on boards as they really are, and leaving nothing behind."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest

from fixtures.agent import doubler, opened, running, start
from fixtures.processes import eventually
from fixtures.sshd import SSHD, running_sshd
from pytest_npu.board.shell import LocalLink
from pytest_npu.errors import BoardError, BoardTimeout, LinkLost
from pytest_npu.runtime import Agent
from pytest_npu.runtime.transport.startup import _BOOT

X = np.ones((1, 4), np.float32)


def works(agent, model=None):
    with opened(agent, model) as interpreter:
        return interpreter.run(X)[0][0, 0] == 2


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


def test_it_names_the_boards_versions(agent):
    assert agent.python == sys.version.split()[0]
    assert agent.runtime == "tflite_runtime 0+misbehaving"


def test_a_board_with_two_runtimes_can_be_told_which(tmp_path):
    with start(tmp_path, env=["PYTEST_NPU_RUNTIME=ai_edge_litert"]) as agent:
        assert agent.runtime.startswith("ai_edge_litert")
    with pytest.raises(BoardError, match="No module named 'typo'"):
        start(tmp_path, env=["PYTEST_NPU_RUNTIME=typo"])


def test_a_chatty_login_and_a_chatty_import_do_no_harm(tmp_path):
    banner = r"printf 'Welcome\n\365NP\377 pytest-npu 00 {}\nno newline'; seq 50000 >&2; seq 50000;"
    chatter = "AT_IMPORT=os.write(1, b'loaded' * 50000)"
    with start(tmp_path, before=banner, env=[chatter]) as agent:
        assert works(agent)


def test_odd_paths_and_a_folder_full_of_lookalikes(tmp_path):
    odd = tmp_path / 'it\'s a "$(folder)" `ü`'
    python = script(odd / "my python", f'exec {sys.executable} "$@"')
    for name in ("json", "numpy", "importlib"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    with start(odd, python=python, before=f"cd {tmp_path};") as agent:
        assert works(agent)
    assert len(list(odd.glob("*/*.tflite"))) == 1


@pytest.mark.skipif(not shutil.which("busybox"), reason="needs busybox")
def test_a_busybox_shell_and_python_are_enough(tmp_path):
    class BusyBox(LocalLink):
        def _argv(self, command):
            return [shutil.which("busybox"), "sh", "-c", command]

    link = BusyBox({"PATH": "/nowhere", "TMPDIR": str(tmp_path), "LC_ALL": "C"})
    with Agent.start(link.spawn, python=sys.executable) as agent:
        assert works(agent)


@pytest.mark.parametrize(
    ("body", "told"),
    [
        (None, "has no .*python that can be run"),
        (f'exec {sys.executable} -I -S "$@"', "(?s)no TFLite runtime.*tflite_runtime.*tensorflow"),
        (f'exec {sys.executable} -c "import sys; sys.version_info = (3, 7); $3"', "is too old"),
    ],
)
def test_a_missing_python_or_runtime_is_named(tmp_path, body, told):
    python = script(tmp_path / "python", body) if body else str(tmp_path / "python")
    with pytest.raises(BoardError, match=told) as caught:
        start(tmp_path, python=python)
    assert [finding.id for finding in caught.value.findings] == ["runtime-missing"]


def test_a_runtime_that_dies_on_import_is_the_boards_fault_not_the_links(tmp_path):
    with pytest.raises(BoardError, match=r"(?s)did not start.*illegal") as caught:
        start(tmp_path, env=["AT_IMPORT=print('illegal'); os.kill(os.getpid(), 4)"])
    assert not isinstance(caught.value, LinkLost)
    assert [finding.id for finding in caught.value.findings] == ["runtime-crash"]


@pytest.mark.parametrize(
    ("before", "error", "told"),
    [
        ("echo Connection refused >&2; exit 255;", LinkLost, "Connection refused"),
        (f"echo {shlex.quote(_BOOT)} >&2; exit 1;", LinkLost, "did not start"),
        ("yes;", LinkLost, "printed more than 1 MiB"),
        ("echo Password:; sleep 600;", BoardTimeout, r"did not start in 1\.5 s"),
    ],
)
def test_a_login_that_goes_wrong_is_quoted(tmp_path, before, error, told):
    with pytest.raises(error, match=told):
        start(tmp_path, before=before, start_timeout=1.5 if error is BoardTimeout else 60)


def test_a_model_is_sent_once_even_across_agents(tmp_path):
    model = doubler(padding=6 << 20)
    for expected in (len(model.data), 0):
        with start(tmp_path) as agent:
            assert works(agent, model) and works(agent, model)
            assert agent.bytes_sent == expected
            assert agent.connection.bytes_written < expected + 100_000


def test_it_works_with_no_room_for_a_cache(tmp_path):
    model = doubler(padding=1 << 16)
    with start(tmp_path, before="ulimit -f 1;") as agent:
        assert works(agent, model) and works(agent, model)
        assert agent.bytes_sent == 2 * len(model.data)
    assert not list(tmp_path.glob("*/*"))


def test_a_board_that_cannot_start_a_process_says_so(tmp_path):
    with start(tmp_path, before="ulimit -n 24;") as agent, ExitStack() as held:
        with pytest.raises(BoardError, match=r"could not start.*Too many open files"):
            for _ in range(24):
                held.enter_context(opened(agent))
        held.close()
        assert works(agent)


HOST = """
import shlex, sys
import numpy as np
from fixtures.agent import LocalLink, doubler, opened, start

class Link(LocalLink):
    def _argv(self, command):
        return [*shlex.split(sys.argv[2]), command]

agent = start(sys.argv[1], Link())
hung = opened(
    agent,
    doubler((1024, 1024)),
    load="print(os.getpid(), os.getppid(), subprocess.Popen(['sleep', '600']).pid)",
    invoke="import signal; signal.signal(15, signal.SIG_IGN);"
    f"open({sys.argv[1]!r} + '/hung', 'w'); ctypes.PyDLL(None).sleep(600)",
)
print(hung.output.splitlines()[0], agent.connection.process.pid, flush=True)
hung.set_tensor(0, np.ones((1024, 1024), np.float32))
for _ in range(3):  # More than the hung child's pipe can hold.
    hung._submit({})
hung.invoke()
"""


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize("link", ["local", "ssh"])
def test_nothing_outlives_the_host_even_with_a_hung_child(tmp_path, request, link, how):
    if link == "ssh" and not SSHD:
        pytest.skip("needs an OpenSSH server")
    with ExitStack() as stack:
        shell = "sh -c"
        if link == "ssh":
            sshd = stack.enter_context(running_sshd(tmp_path / "sshd"))
            shell = (
                f"ssh -F {sshd.config} -o StrictHostKeyChecking=no "
                "-o UserKnownHostsFile=/dev/null loopback-board"
            )
        host = subprocess.Popen(
            [sys.executable, "-c", HOST, tmp_path, shell],
            cwd=request.config.rootpath,
            stdout=subprocess.PIPE,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        stack.enter_context(host)
        stack.callback(host.kill)
        pids = [int(word) for word in host.stdout.readline().split()]
        assert eventually((tmp_path / "hung").exists)
        assert len(pids) == 4 and all(map(running, pids))
        host.send_signal(how)
        assert eventually(lambda: not any(map(running, [host.pid, *pids])))


@pytest.mark.parametrize("how", [signal.SIGHUP, signal.SIGTERM, signal.SIGKILL])
def test_no_child_outlives_the_agent(tmp_path, how):
    with start(tmp_path) as agent:
        kill = f"os.kill(os.getppid(), {how:d}); time.sleep(600)"
        interpreter = opened(agent, load="print(os.getpid())", invoke=kill)
        with pytest.raises(LinkLost, match="connection ended"):
            interpreter.run(X)
        assert eventually(lambda: not running(int(interpreter.output.split()[0])))


def test_a_fork_of_the_host_cannot_end_the_agent(agent):
    if (pid := os.fork()) == 0:
        agent.close()
        os._exit(0)
    os.waitpid(pid, 0)
    assert works(agent)
