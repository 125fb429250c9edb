"""Power, flashing, the link, and leaving nothing behind."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from fixtures.processes import eventually
from fixtures.sim import DIGITS, on_npu, sample, simulated
from pytest_npu.board.catalog import load_profile
from pytest_npu.board.control import Request
from pytest_npu.board.probe import read_conditions, read_info
from pytest_npu.errors import BoardTimeout, LabError, LinkLost, UsageError
from pytest_npu.sim import SimSupply

BOOT_ID = "cat /proc/sys/kernel/random/boot_id"


def running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def start_daemon(link):
    """A process that no shell's end takes with it."""
    return int(link.run("setsid sh -c 'echo $$; exec sleep 600 >&- 2>&-' & sleep 0.2").stdout)


@pytest.mark.parametrize(
    ("board", "soc", "bsp"),
    [
        ("sim-imx95", "i.MX95", "6.6.52_2.2.0"),
        ("sim-imx95-bsp6.12", "i.MX95", "6.12.34_2.1.0"),
        ("sim-imx93", "i.MX93", "6.6.52_2.2.0"),
        ("sim-imx8mp", "i.MX8MP", "6.6.52_2.2.0"),
    ],
)
def test_a_board_is_what_its_profile_describes(board, soc, bsp):
    profile = load_profile(board)
    with simulated(board) as control:
        link = control.bring_up()
        info = read_info(link, profile)
        assert (info.soc, info.bsp, info.simulated) == (soc, bsp, True)
        assert set(profile.compatible) <= set(info.compatible)
        assert read_conditions(link) == {"temperature_c": 45, "governor": "performance"}
        paths = sorted(filter(None, [profile.delegate, profile.device, profile.firmware]))
        assert link.run(f"ls {' '.join(paths)}").stdout.split() == paths
        assert link.run("uname -r").stdout.strip() == info.kernel


def test_boards_keep_their_own_files_and_reach_the_hosts(tmp_path):
    (tmp_path / "a").write_text("hello")
    name = f"/tmp/board-file-{os.getpid()}"
    with simulated("sim-imx95") as first, simulated("sim-imx95", slot=1) as second:
        link = first.bring_up()
        link.put(tmp_path / "a", name)
        link.put(tmp_path / "a", "relative")
        assert link.run(f"cat {name} relative {tmp_path}/a").stdout == "hello" * 3
        link.get(name, tmp_path / "b")
        assert (tmp_path / "b").read_text() == "hello"
        assert not second.bring_up().run(f"cat {name}").ok
        assert not os.path.exists(name)


def test_a_timeout_quotes_the_users_command():
    with simulated("sim-imx95") as control, pytest.raises(BoardTimeout, match="`sleep 30`"):
        control.bring_up().run("sleep 30", timeout=0.2)


def test_a_power_cycle_ends_processes_and_keeps_only_the_disk():
    with simulated("sim-imx93") as control:
        old = control.bring_up()
        assert control.bring_up() is old
        daemon, boot_id = start_daemon(old), old.run(BOOT_ID).stdout
        old.run('touch "$TMPDIR/a" /lib/firmware/b')
        mark = control.console_mark()
        new = control.power_cycle()
        assert not running(daemon)
        assert new.run(BOOT_ID).stdout != boot_id
        assert new.run('ls "$TMPDIR/a" /lib/firmware/b').stdout == "/lib/firmware/b\n"
        assert "U-Boot" in control.console(mark)
        with pytest.raises(LinkLost):
            old.run("true")


def test_flashing_gives_a_fresh_disk_unless_the_image_is_there_already(tmp_path):
    image, said = tmp_path / "image.wic", []
    with simulated("sim-imx95", say=said.append) as control:
        for content, kept in ((b"one", False), (b"one", True), (b"two", False)):
            image.write_bytes(content)
            control.bring_up().run("touch /lib/firmware/mine")
            assert control.flash(image).run("test -e /lib/firmware/mine").ok == kept
    assert ["already" in line for line in said] == [False, True, False]


def test_labgrid_drives_the_power_and_reads_the_console():
    with simulated("sim-imx95") as control:
        link = control.bring_up()
        power, console = map(control.target.get_driver, ("PowerProtocol", "ConsoleProtocol"))
        console.expect("imx95evk login:", timeout=5)
        power.off()
        assert not power.get()
        with pytest.raises(LinkLost):
            link.run("true")
        power.on()
        console.expect("Starting kernel", timeout=5)
        assert control.bring_up().run("true").ok


def test_no_boot_stops_one_unit_or_all(monkeypatch):
    monkeypatch.setenv("PYTEST_XDIST_WORKER_COUNT", "2")
    for fault, slot in (("no-boot", 0), ("no-boot:1", 1)):
        refusal = pytest.raises(LabError, match=rf"(?s)sim-imx95-{slot} did not boot.*u-boot=>")
        with refusal, simulated("sim-imx95", fault, slot=slot):
            pass
    with simulated("sim-imx95", "no-boot:1", slot=0) as control:
        assert control.name == "sim-imx95-0"
    with pytest.raises(UsageError, match="this run has 2 units"):
        SimSupply(Request(load_profile("sim-imx95"), faults=("no-boot:2",))).take(0, 0)


def test_a_unit_that_was_set_aside_is_not_handed_out_again():
    with pytest.raises(LabError, match="set aside"):
        SimSupply(Request(load_profile("sim-imx93"))).take(2, 0, ["sim-imx93-2"])


def test_wrong_settings_are_named(tmp_path, monkeypatch):
    path = tmp_path / "mine.yaml"
    path.write_text("extend: sim-imx95\nsimulator_options: {hardware: imx59}\n")
    with pytest.raises(UsageError, match="hardware: must be one of imx95"):
        SimSupply(Request(load_profile(path)))
    monkeypatch.setenv("PYTEST_NPU_SIM_PYTHON", str(tmp_path / "python"))
    with pytest.raises(UsageError, match="PYTEST_NPU_SIM_PYTHON"), simulated("sim-imx95"):
        pass


def test_a_board_runs_models_and_dies_through_a_real_ssh_server(sshd, monkeypatch):
    for name, value in sshd.env.items():
        monkeypatch.setenv(name, value)
    with simulated("sim-imx95", host=sshd.host) as control, on_npu(control) as load:
        assert control.bring_up().run("echo $SSH_CONNECTION").stdout.split()[-1] == str(sshd.port)
        npu = load(DIGITS)
        npu.run(*sample(npu))
        assert "11 nodes delegated out of 12" in npu.output
        control.set_faults(["kernel-panic"])
        with pytest.raises(LinkLost):
            npu.run(*sample(npu))
        assert control.power_cycle().run("true").ok


def test_closing_leaves_no_file_process_or_descriptor():
    before = set(os.listdir("/proc/self/fd"))
    with simulated("sim-imx95") as control:
        daemon, keeper = start_daemon(control.bring_up()), control.machine._keeper.pid
    control.close()
    assert not (os.path.exists(control.machine.root) or running(daemon) or running(keeper))
    assert eventually(lambda: set(os.listdir("/proc/self/fd")) <= before)


HOLDER = """
import time
from fixtures.sim import simulated
with simulated("sim-imx95") as control:
    daemon = control.bring_up().run("setsid sh -c 'echo $$; exec sleep 600 >&- 2>&-' & sleep 0.2")
    print(control.machine.root, control.machine._keeper.pid, daemon.stdout, flush=True)
    time.sleep(600)
"""


def test_a_killed_holder_leaves_nothing_either(pytestconfig):
    command = [sys.executable, "-c", HOLDER]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=pytestconfig.rootpath) as holder:
        try:
            root, *pids = holder.stdout.readline().decode().split()
            assert os.path.isdir(root) and all(map(running, pids))
        finally:
            holder.kill()
    assert eventually(lambda: not (os.path.exists(root) or any(map(running, pids))))
