"""Whole runs on a board whose disk is read-only or full, or whose clock reads 1970."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from fixtures.project import EXAMPLE
from fixtures.sshd import SSHD, running_sshd

FAULT2FINDING = {
    "zero-output": "parity-mismatch",
    "remoteproc-crash": "remoteproc-crash",
}
SLOW = """
@npu_fault("latency:20")
@requires_latency(max_ms=10)
def test_slow(npu_interpreter): npu_interpreter(MODEL).benchmark(runs=3)
"""
#: In the server's own mount namespace, only the simulator's folder can be written.
READ_ONLY = """
for path in /tmp /var/tmp /dev/shm; do mount --bind $path $path; done
mount --bind {folder} {folder}
for path in / /tmp /var/tmp /dev/shm; do mount -o remount,bind,ro $path; done
exec "$@"
"""
#: The board's own /tmp appears when it boots, so each login covers it.
LOGIN = """
for tmp in {folder}/pytest-npu-sim-*/tmp; do
    mountpoint -q $tmp || {{ mount -t tmpfs -o {options} disk $tmp; cat /dev/zero > $tmp/full; }}
done 2>/dev/null
exec sh -c "$SSH_ORIGINAL_COMMAND"
"""
#: The clock also stands still, so nothing can be timed by it. The simulator keeps its uptime.
PYTHON_OF_1970 = """#!/bin/sh
exec python3 "$1" "$2" "
import sys, time
def stopped(clock):
    return lambda: clock() * sys._getframe(1).f_globals['__name__'].startswith('npu_sim')
time.time, time.time_ns = stopped(time.time), stopped(time.time_ns)
open('{started}', 'w').write(str(time.time()))
$3"
"""


def assert_gates_work(project, *options, more=""):
    cases = ", ".join(f"pytest.param(0, marks=npu_fault({f!r}), id={f!r})" for f in FAULT2FINDING)
    project.tests(
        f"@pytest.mark.parametrize('_', [{cases}, pytest.param(0, id='healthy')])"
        + EXAMPLE.replace("remoteproc):", "remoteproc, _):")
        + SLOW
        + more
    )
    result = project.run(*options)
    name2finding = {f"test_model[{fault}]": finding for fault, finding in FAULT2FINDING.items()}
    name2finding["test_slow"] = "too-slow"
    failed = {name for name, outcome in result.outcomes.items() if outcome != "passed"}
    assert (failed, result.outcomes["test_model[healthy]"]) == (set(name2finding), "passed")
    assert [name for name, found in name2finding.items() if found not in result.texts[name]] == []
    return result


@pytest.mark.parametrize(
    ("options", "refusal"), [("ro", "Read-only file system"), ("size=4k", "No space left")]
)
def test_a_disk_that_takes_nothing(project, monkeypatch, lacking, options, refusal):
    tools = SSHD and shutil.which("unshare") and os.geteuid() == 0
    if not tools or subprocess.run(["unshare", "-m", "true"]).returncode:
        lacking("root with mount namespaces, and an OpenSSH server")
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        folder = Path(name)
        (folder / "login").write_text(LOGIN.format(folder=folder, options=options))
        prefix = ["unshare", "-m", "sh", "-ec", READ_ONLY.format(folder=folder), "sh"]
        with running_sshd(folder / "sshd", [f"ForceCommand sh {folder}/login"], prefix) as server:
            monkeypatch.setenv("PATH", server.env["PATH"])
            monkeypatch.setenv("TMPDIR", name)
            write = "npu_board.run('echo x | tee $TMPDIR/x')"
            more = f"def test_disk(npu_board): assert {refusal!r} in {write}.stderr"
            result = assert_gates_work(
                project, "--board", "sim-imx95", "--npu-host", server.host, more=more
            )
    assert result.outcomes["test_disk"] == "passed"


def test_a_clock_that_reads_1970(project):
    python, started = project.path / "python-of-1970", project.path / "started"
    python.write_text(PYTHON_OF_1970.format(started=started))
    python.chmod(0o755)
    project.write("board-configs/old.yaml", f"extend: sim-imx95\npython: {python}")
    assert_gates_work(project, "--board", "old")
    assert started.read_text() == "0.0"
