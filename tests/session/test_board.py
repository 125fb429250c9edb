"""The session's objects on a simulated board, without the plugin."""

import contextlib
import inspect
import shutil

import pytest
from ai_edge_litert.interpreter import Interpreter

from fixtures.sim import DIGITS, sample
from pytest_npu import CheckFailed, LabError, NpuBoard, NpuInterpreter, NpuSession, UsageError
from pytest_npu.board.catalog import load_profile
from pytest_npu.board.control import Request
from pytest_npu.board.kernel_log import Snapshot
from pytest_npu.board.remoteproc import RemoteprocError
from pytest_npu.checks.gates.delegation import DelegationOptions
from pytest_npu.errors import BoardError
from pytest_npu.findings import Finding
from pytest_npu.plugin.keeper import BoardKeeper, Busy
from pytest_npu.report.recorder import read_entry
from pytest_npu.session.connect import open_board
from pytest_npu.session.entry import entry_of
from pytest_npu.session.log import Evidence, Logs
from pytest_npu.session.requirements import Requirements
from pytest_npu.session.settings import Settings


@pytest.fixture
def board(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with open_board(Request(load_profile("sim-imx95"))) as board:
        yield board


def test_the_interpreter_has_every_public_method_of_the_runtimes():
    for name, method in inspect.getmembers(Interpreter, inspect.isfunction):
        if not name.startswith("_"):
            ours = inspect.signature(getattr(NpuInterpreter, name))
            assert list(ours.parameters) == list(inspect.signature(method).parameters)


def test_a_model_is_a_path_or_bytes_and_is_named_from_the_root(board, tmp_path):
    session = NpuSession(board, contextlib.ExitStack())
    shutil.copy(DIGITS, tmp_path / "a b.tflite")
    assert "of a b.tflite on" in repr(session.interpreter(model_path=tmp_path / "a b.tflite"))
    assert session.interpreter(model_content=DIGITS.read_bytes()).delegation.total_ops == 12
    for arguments in ({}, {"model": "absent.tflite"}, {"model": DIGITS, "env": ["A"]}):
        with pytest.raises(UsageError):
            session.interpreter(**arguments)


def test_a_resize_outlives_a_power_cycle(board):
    cpu = board.cpu_interpreter(DIGITS)
    cpu.resize_tensor_input(cpu.get_input_details()[0]["index"], [1, 8, 8, 1])
    cpu.allocate_tensors()
    before = cpu.run(*sample(cpu))
    NpuBoard(board).power_cycle()
    assert (cpu.run(*sample(cpu))[0] == before[0]).all()


def test_commands_and_files(board, tmp_path):
    handle = NpuBoard(board)
    assert handle.run(["printf", "%s", "$(id); 'a'"]).stdout == "$(id); 'a'"
    with pytest.raises(CheckFailed, match=r"(?s)status 3.*stderr +oops"):
        handle.run("echo oops >&2; exit 3", check=True)
    handle.put(DIGITS, "/lib/firmware/copy")
    handle.get("/lib/firmware/copy", tmp_path / "back")
    assert (tmp_path / "back").read_bytes() == DIGITS.read_bytes()
    assert "Linux" in handle.dmesg()


def test_the_kernels_evidence_is_recorded_only_for_a_model_that_ran(board):
    def evidence():
        return entry_of(board, board.log.evidence(), None)["models"][0]["kernel_evidence"]

    npu = board.interpreter(DIGITS)
    assert evidence() == []
    npu.run(*sample(npu))
    assert "neutron-rproc" in " ".join(evidence())
    npu.close()
    board.restart(board.control.power_cycle)
    board.begin()
    board.control.set_faults(["needs-conversion"])
    on_cpu = board.interpreter(DIGITS)
    on_cpu.run(*sample(on_cpu))
    assert "is now up" in board.log.logs().kernel
    assert evidence() == []


def test_a_failed_comparison_is_not_hidden_by_a_later_pass(board):
    npu = board.interpreter(DIGITS)
    board.control.set_faults(["zero-output"])
    assert not npu.compare().passed
    board.control.set_faults([])
    assert npu.compare().passed
    assert entry_of(board, board.log.evidence(), None)["models"][0]["parity"]["status"] == "failed"


def requiring(*markers):
    return Requirements({"delegation": [DelegationOptions(**given) for given in markers]})


@pytest.mark.parametrize(
    "wanted",
    [(), ({"min_ratio": 0, "on_npu": ["CONV_2D"]},), ({"min_ratio": 0}, {"min_ratio": 0.9})],
)
def test_work_that_left_the_npu_after_loading_fails_unless_that_is_allowed(board, wanted):
    board.load(DIGITS).remote.partitions_lost = 1
    requiring({"min_ratio": 0}).judge(board.log)
    with pytest.raises(CheckFailed, match="1 NPU partition ran on the CPU"):
        requiring(*wanted).judge(board.log)


def test_an_error_that_only_the_kernel_logged_fails(board):
    board.interpreter(DIGITS)
    Requirements().judge(board.log)
    board.control.machine.kernel.log(
        "remoteproc remoteproc0: crash detected in neutron-rproc: type watchdog"
    )
    with pytest.raises(CheckFailed, match="remoteproc-crash"):
        Requirements().judge(board.log)


@pytest.mark.parametrize("said", ["Frobnicator 17", "Node number 3 (AcmeNpu) failed to prepare."])
def test_a_caught_failure_that_no_rule_knows_is_no_pass(board, monkeypatch, said):
    def refuse(*_):
        raise BoardError(said)

    monkeypatch.setattr(board.agent, "open", refuse)
    with pytest.raises(BoardError):
        board.interpreter(DIGITS)
    with pytest.raises(BoardError, match="The test went on after this error"):
        Requirements().judge(board.log)


def test_a_caught_wrong_call_is_no_failure_of_the_board(board):
    npu = board.interpreter(DIGITS)
    npu.resize_tensor_input(npu.get_input_details()[0]["index"], [2, 8, 8, 1])
    with pytest.raises(RuntimeError, match="not ready"):
        npu.invoke()
    Requirements().judge(board.log)


def test_a_long_log_is_cut_once_so_that_the_record_counts_what_is_left_out(board):
    evidence = Evidence(Logs("#" * 100_000, "", ""), ())
    entry = {"key": "test", **entry_of(board, evidence, None)}
    kept = read_entry(entry, {})[1].logs["output"]
    assert f"[{100_000 - kept.count('#')} characters left out]" in kept


def test_health_needs_the_kernel_log_or_a_console(board, monkeypatch):
    monkeypatch.setattr(board.kernel_log, "snapshot", lambda timeout=0: Snapshot("", None))
    board.begin()
    board.log.remoteproc().assert_healthy()
    monkeypatch.setattr(board.control, "console", lambda since: None)
    with pytest.raises(CheckFailed, match="evidence-unavailable"):
        board.log.remoteproc().assert_healthy()


def test_the_npus_processor_is_read_only_and_one_that_is_absent_fails(board):
    processor = board.log.remoteproc()
    assert (processor.present, processor.read_only, processor.state) == (True, True, "offline")
    with pytest.raises(RemoteprocError, match="remoteproc-read-only"):
        processor.start()
    with pytest.raises(CheckFailed, match="is offline, not running"):
        processor.wait_for("running", timeout=0.1)
    with pytest.raises(UsageError, match="Did you mean 'imx-rproc'"):
        processor["imx_rproc"]
    processor.name = "other-rproc"
    with pytest.raises(CheckFailed, match=r"(?s)device-unavailable.*neutron-rproc"):
        processor.assert_healthy()


def test_what_a_test_changed_is_put_back(board, tmp_path):
    (other,) = board.log.remoteproc().others
    before = other.state in ("running", "attached"), other.firmware
    NpuBoard(board).get(f"/lib/firmware/{other.firmware}", tmp_path / "mine.elf")
    other.load(tmp_path / "mine.elf")
    other.start()
    assert other.firmware.endswith("mine.elf")
    assert other.events[-1].kind == "boot"
    board.log.remoteprocs.restore()
    assert (other.state == "running", other.firmware) == before
    assert "mine.elf" not in board.link.run("ls /lib/firmware").stdout


@contextlib.contextmanager
def leased(name, **settings):
    keeper = BoardKeeper(Request(load_profile(name)), Settings(**settings), 0, {})
    try:
        yield keeper
    finally:
        keeper.release()


def test_a_version_mismatch_warns_unless_told_to_stop(monkeypatch):
    warning = Finding("microcode-mismatch", "warning", "the converter is newer")
    with leased("sim-imx95", strict_versions=True) as keeper:
        board = keeper.begin("test")
        monkeypatch.setattr(board.stack, "check_model", lambda *_: [warning])
        with pytest.raises(CheckFailed, match="microcode-mismatch"):
            board.interpreter(DIGITS)
        board.settings = Settings()
        assert warning in board.load(DIGITS).findings


def test_a_board_that_died_between_tests_is_revived_and_costs_no_test():
    with leased("sim-imx95") as keeper:
        keeper.begin("first").link.close()
        assert keeper.begin("second").interpreter(DIGITS).delegation.ratio > 0.9


def test_the_wait_for_a_busy_board_has_an_end(monkeypatch):
    with leased("sim-imx95", wait=60) as keeper:
        monkeypatch.setattr(keeper.provider, "take", lambda *_: None)
        with pytest.raises(Busy):
            keeper.begin("test", patience=1)
        with pytest.raises(LabError, match=r"stayed busy for 60 s \(--npu-wait\)"):
            keeper.begin("test")


def test_a_logs_guess_at_the_share_gives_way_to_the_measured_one(board):
    board.interpreter(DIGITS)
    guess = Finding("low-delegation", "warning", "most nodes stay on the CPU", suspected=True)
    assert entry_of(board, Evidence(Logs("", "", ""), (guess,)), None)["findings"] == []


def test_a_comparison_on_a_second_process_counts_as_running_on_the_npu(board):
    npu = board.interpreter(DIGITS)
    npu.close()
    assert not board.log.observations[0].ran_on_npu
    npu.assert_parity()
    assert board.log.observations[0].ran_on_npu
