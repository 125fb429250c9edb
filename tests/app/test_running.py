"""Starting and ending a program, over a real SSH connection. No model takes part."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from fixtures.app import compiler
from fixtures.processes import eventually
from fixtures.sim import DIGITS
from pytest_npu import BoardError, NpuApp, UsageError
from pytest_npu.app.process import MAX_OUTPUT
from pytest_npu.board.control import Request
from pytest_npu.board.profile import Profile
from pytest_npu.session.connect import open_board

#: They leave the process group, the working folder and the environment, but never all of them.
DAEMONS = (
    "setsid sh -c 'cd /; trap \"\" HUP; echo $$ >> {pids}; exec sleep 300' >/dev/null 2>&1 & "
    "setsid env -i /bin/sh -c 'echo $$ >> {pids}; exec /bin/sleep 300' & "
    "until [ $(cat {pids} | wc -l) = 2 ]; do sleep 0.1; done 2>/dev/null; "
    "mkdir locked; touch locked/file; chmod 0 locked; echo $$ >> {pids}; pwd > {pids}.folder"
)


@pytest.fixture(params=["sh", "busybox"])
def app(request, sshd, tmp_path, lacking):
    prefix = ["env", "FROM_PREFIX=yes"]
    if request.param == "busybox":
        busybox = shutil.which("busybox") or lacking("BusyBox")
        (tools := tmp_path / "tools").mkdir()
        subprocess.run([busybox, "--install", "-s", tools], check=True)
        prefix.append(f"PATH={tools}")
    profile = Profile(
        name="desk", delegate="libnone.so", env={"A": "1", "B": "2"}, command_prefix=tuple(prefix)
    )
    with contextlib.ExitStack() as stack:
        board = stack.enter_context(open_board(Request(profile, sshd.host), agent=False))
        yield NpuApp(board, stack)


def is_gone(pids):
    def alive(pid):
        with contextlib.suppress(OSError):
            return bool(Path(f"/proc/{pid}/cmdline").read_bytes())

    folder = Path(Path(f"{pids}.folder").read_text().strip()).parent.parent
    return not (folder.exists() or any(map(alive, pids.read_text().split())))


def test_arguments_files_and_variables_arrive_as_they_are(app, tmp_path):
    script = tmp_path / "it's a $cript"
    script.write_text('#!/bin/sh\nprintf "[%s]" "$@" "$A$B$FROM_PREFIX"; ls . clips >&2; exit 3\n')
    script.chmod(0o700)
    (tmp_path / "clips").mkdir()
    (tmp_path / "clips/-one").touch()
    words = ["$(touch made)", "a  'b' \"c\"", "", "*", "-n\n", "é;", 5]
    run = app.run(
        [f"./{script.name}", *words],
        files=[script, tmp_path / "clips"],
        env={"B": "`x` $A"},
        check=False,
    )
    assert run.stdout == "".join(f"[{word}]" for word in [*words, "1`x` $Ayes"])
    assert (run.returncode, run.stderr) == (3, f".:\nclips\n{script.name}\n\nclips:\n-one\n")


def test_every_ending_is_told_and_leaves_nothing(app, tmp_path):
    endings = {
        "kill -SEGV $$": r"status 139 \(SIGSEGV\)",
        "echo waiting for a camera; sleep 300": "did not end within 2 s(.|\n)*waiting for a camera",
        "./absent": r"status 127(.|\n)*\./NAME",
    }
    for number, (ending, told) in enumerate(endings.items()):
        pids = tmp_path / f"pids{number}"
        with pytest.raises(BoardError, match=told):
            app.run(f"{DAEMONS.format(pids=pids)}; {ending}", timeout=2 if "300" in ending else 60)
        assert is_gone(pids)


def test_a_service_that_floods_is_heard_and_stopped(app):
    with app.start("yes | head -n 3000000; sleep 1; echo ready; trap 'echo bye' TERM; yes") as it:
        it.wait_for("ready")
        with pytest.raises(UsageError, match="stop"):
            _ = it.models
    assert len(it.stdout) < MAX_OUTPUT + 100 and it.stdout.endswith("bye\n")
    with pytest.raises(BoardError, match="did not print 'ready' before it ended"):
        app.start("echo no camera").wait_for("ready")


@pytest.mark.parametrize("app", ["sh"], indirect=True)
def test_a_program_that_ignores_sigterm_is_killed(app):
    assert app.run("trap '' TERM; sleep 300", seconds=1).returncode == 137


@pytest.mark.parametrize("app", ["sh"], indirect=True)
def test_bad_arguments_are_refused(app, tmp_path):
    twin = shutil.copy(DIGITS, tmp_path)
    for command, options, told in [
        ([], {}, "empty"),
        (None, {}, "a line of shell or a list"),
        (["a\0"], {}, "NUL"),
        ("true", {"files": [DIGITS, twin]}, "would both be"),
        ("true", {"files": "absent.tflite"}, "no file or folder absent.tflite"),
        ("true", {"models": [__file__]}, "not a TFLite model"),
        ("true", {"env": {"A B": 1}}, "not the name of a variable"),
        ("true", {"seconds": 0}, "more than 0 seconds"),
        ("true", {"timeout": "5"}, "more than 0 seconds"),
    ]:
        with pytest.raises(UsageError, match=told):
            app.run(command, **options)


@pytest.mark.parametrize("app", ["sh"], indirect=True)
def test_where_the_tap_cannot_go_the_log_speaks(app, tmp_path, monkeypatch):
    line = "INFO: A delegate: 11 nodes delegated out of 12 nodes with 1 partitions."
    source = f'int puts(const char *); int main(void) {{ return puts("{line}") < 0; }}'
    command = [compiler(), "-static", "-o", tmp_path / "static", "-xc", "-"]
    subprocess.run(command, input=source, text=True, check=True)

    def why_unwatched(command):
        (model,) = app.run(command, files=[tmp_path / "static", DIGITS]).models
        assert (model.delegation.npu_ops, model.inferences) == (11, None)
        return model.compare().message

    assert "may be static" in why_unwatched(["./static"])
    assert "not in the process that used the delegate" in why_unwatched("./static; true")
    monkeypatch.setattr("pytest_npu.app.launch.build_tap", lambda *_: Path(__file__))
    assert "refuses the tap" in why_unwatched(["echo", line])


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_nothing_is_left_when_the_host_ends(sshd, tmp_path, ending):
    pids = tmp_path / "pids"
    options = ["--board=generic", "--npu-delegate=libnone.so", f"--npu-host={sshd.host}"]
    line = f"{DAEMONS.format(pids=pids)}; sleep 300"
    command = [sys.executable, "-m", "pytest_npu", "run", *options, "--", "sh", "-c", line]

    def as_in_a_terminal():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen(command, preexec_fn=as_in_a_terminal, start_new_session=True) as host:
        assert eventually(lambda: Path(f"{pids}.folder").exists())
        os.killpg(host.pid, ending)
    assert eventually(lambda: is_gone(pids))
