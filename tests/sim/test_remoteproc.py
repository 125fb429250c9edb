"""The simulated kernel's remote processors, against what a real kernel does."""

import time

import pytest

from fixtures.processes import eventually
from fixtures.sim import DIGITS, on_npu, sample, simulated

CRASH = "/sys/kernel/debug/remoteproc/remoteproc1/crash"
BOOT = [
    "powering up imx-rproc",
    "Booting fw image rproc-imx-rproc-fw, size 66896",
    "remote processor imx-rproc is now up",
]


class Processor:
    def __init__(self, link, index):
        self.link, self.folder = link, f"/sys/class/remoteproc/remoteproc{index}"

    def read(self, name):
        return self.link.run(f"cat {self.folder}/{name}").stdout.strip()

    def write(self, name, value):
        """The reason for a refusal, and what the kernel logged."""
        path = name if name.startswith("/") else f"{self.folder}/{name}"
        result = self.link.run(f"dmesg -C; printf %s {value} | tee {path}")
        logged = [line.split(": ", 1)[1] for line in self.link.run("dmesg").stdout.splitlines()]
        assert result.ok == (not result.stderr)
        return result.stderr.rpartition(": ")[2].strip(), logged


@pytest.fixture
def cortex_m():
    with simulated("sim-imx95") as control:
        yield Processor(control.bring_up(), 1)


def test_starts_are_counted(cortex_m):
    assert cortex_m.write("state", "stop") == ("Invalid argument", [])
    assert cortex_m.write("state", "start") == ("", BOOT)
    assert cortex_m.write("state", "start") == ("", [])
    assert cortex_m.write("state", "stop") == ("", [])
    assert cortex_m.read("state") == "running"
    assert cortex_m.write("state", "stop") == ("", ["stopped remote processor imx-rproc"])
    assert cortex_m.read("state") == "offline"
    assert cortex_m.write("state", "go") == ("Invalid argument", ["Unrecognised option: go"])


def test_firmware_cannot_change_while_running(cortex_m):
    cortex_m.write("state", "start")
    refusal = ("Device or resource busy", ["can't change firmware while running"])
    assert cortex_m.write("firmware", "other.elf") == refusal
    assert cortex_m.read("firmware") == "rproc-imx-rproc-fw"


def test_missing_and_corrupt_firmware_fail_only_at_the_start(cortex_m):
    assert cortex_m.write("firmware", "mine.elf") == ("", [])
    reason, logged = cortex_m.write("state", "start")
    assert reason == "No such file or directory"
    assert logged[-2:] == ["request_firmware failed: -2", "Boot failed: -2"]
    cortex_m.link.run("head -c 100 /dev/zero > /lib/firmware/mine.elf")
    reason, logged = cortex_m.write("state", "start")
    assert reason == "Invalid argument"
    assert logged[-2:] == ["Image is corrupted (bad magic)", "Boot failed: -22"]
    assert cortex_m.read("state") == "offline"


def test_a_crash_shows_only_in_the_log(cortex_m):
    cortex_m.write("state", "start")
    _, logged = cortex_m.write(CRASH, "1")
    assert logged[0] == "crash detected in imx-rproc: type watchdog"
    assert "recovering imx-rproc" in logged
    assert cortex_m.read("state") == "running"
    assert cortex_m.write(CRASH, "yes") == ("Invalid argument", [])


def test_without_recovery_it_stays_crashed(cortex_m):
    cortex_m.write("state", "start")
    cortex_m.write("recovery", "disabled")
    cortex_m.write(CRASH, "1")
    assert cortex_m.read("state") == "crashed"
    cortex_m.write("recovery", "recover")
    assert cortex_m.read("state") == "running"


def test_the_npus_own_is_read_only_even_for_a_redirection(cortex_m):
    npu = Processor(cortex_m.link, 0)
    for name, value in (("state", "start"), ("firmware", "x"), ("recovery", "disabled")):
        assert npu.write(name, value) == ("Permission denied", [])
    assert "Permission denied" in npu.link.run(f"echo start > {npu.folder}/state").stderr
    assert npu.link.run(f"echo start >{cortex_m.folder}/state").stdout == ""
    assert (npu.read("state"), cortex_m.read("state")) == ("offline", "running")


def test_neutron_is_up_only_while_in_use_and_recovers_from_its_fault():
    with simulated("sim-imx95", "remoteproc-crash") as control, on_npu(control) as load:
        processor = Processor(control.bring_up(), 0)
        assert processor.read("state") == "offline"
        npu = load(DIGITS)
        npu.run(*sample(npu))
        time.sleep(1.3)
        assert processor.read("state") == "running"
        assert control.console().count("crash detected in neutron-rproc") == 1
        npu.close()
        assert eventually(lambda: processor.read("state") == "offline")


def test_ethos_u_stays_up_and_times_out_once_its_processor_is_stopped():
    with simulated("sim-imx93") as control, on_npu(control) as load:
        processor = Processor(control.bring_up(), 0)
        load(DIGITS).close()
        assert processor.read("state") == "running"
        assert processor.read("firmware") == "ethosu_firmware"
        npu = load(DIGITS)
        assert "can't change firmware or remote processor is running" in control.console()
        processor.write("state", "stop")
        with pytest.raises(RuntimeError, match="Ethos_u inference failed"):
            npu.run(*sample(npu))
