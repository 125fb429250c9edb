"""Boards under xdist and beside other plugins, and what happens when they die."""

import os
import random
import secrets
import signal
import subprocess
import sys
from collections import Counter

import pytest

from fixtures.processes import eventually, holding
from fixtures.project import EXAMPLE

SIM = ("--board", "sim-imx95")
MANY = """
@pytest.fixture(scope="module")
def npu(npu_session): return npu_session.interpreter(MODEL)

@pytest.mark.parametrize("n", range(6))
def test_run(npu, npu_board, n):
    npu.run(*zeros(npu))
    assert npu_board.info.profile in repr(npu)
def test_plain(): pass
"""


def units(result):
    return Counter(row["npu"]["unit"] for row in result.rows if row["npu"])


@pytest.mark.parametrize("workers", ["0", "1", "3"])
def test_each_test_runs_on_each_kind(project, workers):
    project.tests(MANY)
    result = project.run(*SIM, "--board", "sim-imx93", "-n", workers)
    assert (result.ret, len(result.rows), len(result.outcomes)) == (0, 13, 13)
    for row in filter(lambda row: row["npu"], result.rows):
        assert row["npu"]["board"]["profile"] in row["name"]
        assert row["npu"]["key"] == f"test_it.py::test_run[{row['name'][-2]}]"


def test_each_worker_has_a_board_and_a_file_can_stay_on_one(project):
    project.tests(MANY)
    assert len(units(project.run(*SIM, "-n", "2"))) == 2
    assert len(units(project.run(*SIM, "-n", "2", "--dist", "loadfile"))) == 1


def test_a_tests_group_is_no_part_of_its_key(project):
    project.tests("@pytest.mark.xdist_group('one')\ndef test_it(npu_board): pass")
    rows = project.run(*SIM, "--board", "sim-imx93", "-n", "1", "--dist", "loadgroup").rows
    assert [row["npu"]["key"] for row in rows] == ["test_it.py::test_it"] * 2


def test_a_board_that_does_not_boot_is_set_aside(project):
    project.tests(MANY)
    result = project.run(*SIM, "-n", "2", "--npu-fault", "no-boot:1")
    assert (result.ret, len(result.rows), list(units(result).values())) == (0, 7, [6])
    assert "is set aside" in result.text


@pytest.mark.parametrize("workers", ["0", "2"])
def test_with_none_left_the_rest_are_errors(project, workers):
    project.tests(MANY)
    result = project.run(*SIM, "-n", workers, "--npu-fault", "no-boot")
    assert (result.ret, Counter(row["outcome"] for row in result.rows)) == (
        75,
        {"error": 6, "passed": 1},
    )


def test_workers_beyond_the_boards_do_not_share_one(project):
    project.tests(
        """
        @pytest.mark.parametrize("n", range(4))
        def test_it(npu_board, n): Path(os.environ["PYTEST_XDIST_WORKER"]).touch()
        """
    )
    desk = ("--board", "generic", "--npu-host", "local")
    assert project.run(*desk, "-n", "3").ret == 0
    assert len(list(project.path.glob("gw*"))) == 1
    assert "1 worker [4 items]" in project.run(*desk, "-n", "auto").text


def test_a_killed_worker_costs_one_test(project):
    project.tests("def test_kill(npu_board): os.kill(os.getpid(), 9)\n" + MANY)
    result = project.run(*SIM, "-n", "2")
    assert Counter(row["outcome"] == "passed" for row in result.rows) == {True: 7, False: 1}


def test_a_hang_fails_its_test_and_the_board_is_restarted(project):
    project.tests(f"@npu_fault('hang'){EXAMPLE}{EXAMPLE.replace('test_model', 'test_next')}")
    result = project.run(*SIM, "--npu-timeout", "8")
    assert result.outcomes == {"test_model": "failed", "test_next": "passed"}
    assert "npu-timeout" in result.texts["test_model"]
    assert "power-cycling" in result.text


def test_a_board_that_stays_sick_after_a_restart_is_set_aside(project):
    project.tests(EXAMPLE + EXAMPLE.replace("test_model", "test_next"))
    result = project.run(*SIM, "--npu-fault", "kernel-panic")
    assert (result.ret, result.outcomes) == (1, {"test_model": "failed", "test_next": "error"})
    assert "its NPU does not work" in result.texts["test_next"]
    assert "kernel-panic" in [finding["id"] for finding in result.rows[1]["npu"]["findings"]]


@pytest.mark.parametrize(("when", "boots"), [("never", 1), ("module", 2), ("test", 4)])
def test_power_cycles_on_schedule(project, when, boots):
    for name in ("test_a.py", "test_b.py"):
        project.tests(
            """
            @pytest.mark.parametrize("n", range(2))
            def test_it(npu_board, n):
                Path("boot-" + npu_board.run("cat /proc/sys/kernel/random/boot_id").stdout).touch()
            """,
            name,
        )
    assert project.run(*SIM, "--npu-power-cycle", when).ret == 0
    assert len(list(project.path.glob("boot-*"))) == boots


def test_killing_a_board_is_never_retried_into_a_pass(project):
    project.tests(
        """
        def first_time(name): return not Path(name).exists() and not Path(name).touch()
        def test_killer(npu_interpreter, npu_board):
            if first_time("a"):
                npu_board._board.control.set_faults(["kernel-panic"])
            try:
                npu_interpreter(MODEL).assert_parity()
            finally:
                npu_board._board.control.set_faults([])
        @requires_delegation
        def test_flaky(npu_interpreter):
            npu_interpreter(MODEL)
            assert not first_time("b")
        """
    )
    result = project.run(*SIM, "--reruns", "1")
    assert result.outcomes == {"test_killer": "failed", "test_flaky": "passed"}


def test_beside_other_plugins(project):
    stuck = "@pytest.mark.timeout(3, func_only=True)\n@npu_fault('hang')"
    project.tests(stuck + EXAMPLE + MANY)
    others = ("--cov=.", "--html=report.html", "--junitxml=junit.xml", "-p", "randomly")
    result = project.run(*SIM, *others, shuffled=True)
    assert Counter(result.outcomes.values()) == {"failed": 1, "passed": 7}
    assert "Timeout" in result.texts["test_model"]
    assert "sim-imx95" in (project.path / "junit.xml").read_text()
    assert (project.path / "report.html").exists()


def test_last_failed_exit_first_and_the_debugger(project):
    project.tests(f"@npu_fault('zero-output'){EXAMPLE}{MANY}")
    assert project.run(*SIM, "-x").outcomes == {"test_model": "failed"}
    assert project.run(*SIM, "--lf").outcomes == {"test_model": "failed"}
    command = [sys.executable, "-m", "pytest", *SIM, "--lf", "--pdb"]
    typed = b"p 'ops', npu.delegation.total_ops, len(npu.run(*zeros(npu)))\nc\n"
    assert "('ops', 12, 1)" in project.pytester.run(*command, stdin=typed).stdout.str()


@pytest.mark.parametrize(
    "how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda s: s.name
)
def test_nothing_is_left_running_after_a_signal(project, sshd, how):
    project.tests(
        """
        @npu_fault("hang")
        def test_it(npu_interpreter, npu_board):
            npu = npu_interpreter(MODEL)
            Path("session").write_text(npu_board.run("echo $SSH_CONNECTION").stdout.strip())
            npu.run(*zeros(npu))
        """
    )
    command = [sys.executable, "-m", "pytest", *SIM, "--npu-host", sshd.host, "--npu-report=r.json"]
    note = project.path / "session"
    with subprocess.Popen(command, start_new_session=True) as run:
        assert eventually(lambda: note.exists() and note.read_text(), 120)
        on_board = f"SSH_CONNECTION={note.read_text()}"
        assert holding(on_board, "environ")
        os.killpg(run.pid, how)
    assert eventually(lambda: not holding(on_board, "environ"))
    assert (project.path / "r.json").exists() == (how != signal.SIGKILL)


def test_soak(project, tmp_path, monkeypatch):
    """SOAK_TESTS=2000 is the full size."""
    size, chance = int(os.environ.get("SOAK_TESTS", "100")), random.Random(1)
    faults = [
        *("needs-conversion", "ioctl-mismatch", "npu-timeout", "delegate-missing", "segfault"),
        *("rejects:CONV_2D", "frozen-output", "zero-output", "bad-op:CONV_2D", "kernel-panic"),
        *("remoteproc-crash", "microcode-mismatch", "device-permission"),
    ]
    plan = [chance.choice(faults) if chance.random() < 0.1 else "" for _ in range(size)]
    project.tests(
        f"PLAN = {plan}\n"
        "@pytest.mark.parametrize('n', "
        "[pytest.param(n, marks=[npu_fault(f)] if f else []) for n, f in enumerate(PLAN)])"
        + EXAMPLE.replace("remoteproc):", "remoteproc, n):")
        + "    assert len(os.listdir('/proc/self/fd')) < 60\n"
    )
    mark = secrets.token_hex(8)
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setenv("SOAK_MARK", mark)
    result = project.run(*SIM, "-n", "2")
    assert len(result.rows) == size
    assert result.outcomes == {
        f"test_model[{n}]": "failed" if fault else "passed" for n, fault in enumerate(plan)
    }
    assert eventually(lambda: not holding(mark, "environ"))
    assert list((tmp_path / "tmp").iterdir()) == []
