"""Boards as they really are, on a real kernel: each must pass a sound model and catch a fault."""

import json
import time

import pytest
from labgrid import Target

from fixtures.project import EXAMPLE
from pytest_npu.board.ssh import connect

pytestmark = pytest.mark.lab

NAME = "qemu-a"
FILL = "for folder in /tmp /dev/shm; do mount -o remount,size=4k $folder; echo > $folder/full; done"
FREEZE = "for folder in / /tmp /run /dev/shm; do mount -o remount,ro $folder; done"
RESTORE = (
    "mount -o remount,rw /; mount -o remount,rw /run; "
    "for folder in /tmp /dev/shm; do mount -o remount,rw,size=50% $folder; done"
)
CRASH = """
def crash(board):
    board.run("for f in /sys/kernel/debug/remoteproc/*/crash; do echo 1 > $f; done; sleep 1")

def test_crash(npu_interpreter, npu_board, remoteproc):
    npu = npu_interpreter(MODEL)
    npu.run(*zeros(npu))
    crash(npu_board)
    %s
    remoteproc.assert_healthy()
"""
#: 300 lines of 900 bytes are twice what the kernel's ring holds.
FLOOD = 'for n in $(seq 300); do printf "<7>%0900d\\n" $n > /dev/kmsg; done'


@pytest.fixture
def as_root(lab):
    lab.ready(NAME)
    link = connect(Target(NAME), host="127.0.0.1", port=lab.boards[NAME].ssh_port, timeout=60)

    def run(command):
        result = link.run(f"set -e; {command}")
        assert result.ok, result.stderr
        return result.stdout

    run("rm -rf /tmp/* /dev/shm/*")
    yield run
    run(f"{RESTORE}; rm -f /tmp/full /dev/shm/full; date -s @{time.time():.0f}")
    link.close()


@pytest.fixture
def run(lab, project, as_root):
    """As a desk board, which has no console to fall back on."""

    def run(user="root"):
        project.write("emulated.yaml", json.dumps(lab.settings()))
        host = f"--npu-host={user}@127.0.0.1:{lab.boards[NAME].ssh_port}"
        return project.run("--board=emulated.yaml", host)

    return run


@pytest.mark.parametrize("disks", [FILL, FREEZE], ids=["full", "read-only"])
def test_no_disk_to_write_to_and_a_clock_in_1970(project, as_root, run, disks):
    as_root(f"date -s @60; {disks}")
    project.tests(EXAMPLE + CRASH % "")
    result = run()
    assert result.outcomes == {"test_model": "passed", "test_crash": "failed"}, result.text
    assert "remoteproc-crash" in result.texts["test_crash"]
    assert as_root("date +%Y; find /tmp /dev/shm -name '*.tflite*'") == "1970\n"


def test_a_user_who_may_not_read_the_kernel_log(project, as_root, run):
    as_root("echo 1 > /proc/sys/kernel/dmesg_restrict")
    unwatched = EXAMPLE.replace("test_model", "test_parity").replace("remoteproc.assert", "# ")
    project.tests(EXAMPLE + unwatched)
    result = run("tester")
    assert result.outcomes == {"test_model": "failed", "test_parity": "passed"}, result.text
    assert "evidence-unavailable" in result.texts["test_model"]


def test_a_kernel_log_that_wraps(project, as_root, run):
    as_root(FLOOD)
    project.tests(EXAMPLE + CRASH % f"npu_board.run({FLOOD!r})")
    result = run()
    assert result.outcomes == {"test_model": "passed", "test_crash": "failed"}, result.text
    assert "evidence-unavailable" in result.texts["test_crash"]
