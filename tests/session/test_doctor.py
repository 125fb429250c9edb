"""Each step of an examination, on a simulated board whose files are tampered with."""

import contextlib
import struct
from dataclasses import replace

import pytest

from pytest_npu.board.catalog import load_profile
from pytest_npu.board.control import Request
from pytest_npu.doctor import Examination, Step, examine
from pytest_npu.doctor.support import redact
from pytest_npu.model.tflite.probe import probe_model
from pytest_npu.session.connect import open_board
from pytest_npu.stacks import get_stack
from pytest_npu.stacks.convert import convert


@pytest.fixture
def board_of():
    with contextlib.ExitStack() as stack:

        def board_of(name, *faults, **changes):
            request = Request(load_profile(name).model_copy(update=changes), faults=faults)
            return stack.enter_context(open_board(request, check=False))

        yield board_of


def step(examination, name):
    return next(step for step in examination.steps if step.name == name)


def without_converter(board):
    board.settings = replace(board.settings, converter="absent")
    return board


@pytest.mark.parametrize(
    ("changes", "name", "finding"),
    [
        ({"compatible": ("fsl,imx8mp",)}, "SoC", "wrong-target"),
        ({"python": "no-such-python"}, "runtime", "runtime-missing"),
        ({"delegate": None}, "delegate", "delegate-missing"),
        ({"device": "/dev/absent0"}, "device", "device-unavailable"),
    ],
)
def test_what_stops_the_examination(board_of, changes, name, finding):
    found = examine(board_of("sim-imx95", **changes))
    assert (step(found, name).status, found.findings[0].id) == ("failed", finding)
    assert (step(found, "load").status, found.healthy) == ("not checked", False)


@pytest.mark.parametrize(
    ("command", "name", "said"),
    [
        ("rm -r /sys/module/neutron /sys/bus/platform/drivers/neutron", "driver", "modprobe"),
        ("rm /lib/firmware/NeutronFirmware.elf", "firmware", "missing or empty"),
        ("rm -r /sys/class/remoteproc/remoteproc0", "remoteproc", "it has imx-rproc"),
    ],
)
def test_a_missing_part(board_of, command, name, said):
    board = board_of("sim-imx95", "delegate-missing")
    assert board.link.run(command).ok
    found = examine(board)
    assert step(found, name).status == "failed"
    assert said in str(found)


def test_a_model_that_runs_outweighs_a_name_that_is_not_found(board_of):
    found = examine(board_of("sim-imx95", driver="renamed"))
    assert (step(found, "driver").status, found.healthy) == ("warning", True)


def test_an_idle_read_only_remoteproc_is_called_normal(board_of):
    detail = step(examine(board_of("sim-imx95")), "remoteproc").detail
    assert "offline, which is normal" in detail and "read-only" in detail


def test_reserved_memory_beyond_the_ram(board_of, tmp_path):
    board = board_of("sim-imx93", "npu-timeout")
    assert step(examine(board), "memory").detail.endswith("256 MiB at 0xc0000000")
    (tmp_path / "reg").write_bytes(struct.pack(">QQ", 0x8000_0000, 1 << 30))
    board.link.run("rm -f /proc/device-tree/memory@80000000/reg")
    board.link.put(tmp_path / "reg", "/proc/device-tree/memory@80000000/reg")
    found = examine(board)
    assert "outside the board's RAM" in found.findings[0].cause
    assert step(found, "kernel log").status != "failed"


def test_other_firmware_on_the_npus_processor(board_of):
    board = board_of("sim-imx93", "delegate-missing")
    board.link.run("cp /lib/firmware/ethosu_firmware /lib/firmware/motor.elf")
    board.log.remoteproc().load("motor.elf")
    board.log.remoteproc().start()
    assert step(examine(board), "remoteproc").findings[0].id == "device-busy"


def test_a_board_that_wants_converted_models_is_not_set_aside(board_of):
    found = examine(without_converter(board_of("sim-imx95-bsp6.12")))
    assert (step(found, "delegation").status, found.healthy) == ("not checked", True)
    mislabelled = examine(board_of("sim-imx95", "needs-conversion", bsp="6.6.52"))
    assert (mislabelled.failed, mislabelled.healthy) == (True, True)


def test_a_board_that_takes_nothing_is_not_healthy(board_of):
    kinds = ("CONV_2D", "DEPTHWISE_CONV_2D", "ADD", "MAX_POOL_2D")
    found = examine(board_of("sim-imx8mp", *(f"rejects:{kind}" for kind in kinds)))
    assert (found.findings[0].id, found.healthy) == ("cpu-fallback", False)


def test_a_converted_model_that_the_bsp_ships(board_of, tmp_path):
    board = board_of("sim-imx95-bsp6.12")
    converted = convert(probe_model(), board.stack, board.profile, board.info).model
    (tmp_path / "net_converted.tflite").write_bytes(converted.data)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(board.stack, "shipped_models", (f"{tmp_path}/*_converted.tflite",))
        found = examine(without_converter(board))
        assert found.verdict == "The NPU runs a model, but its results were not checked."
        (tmp_path / "net.tflite").write_bytes(probe_model().data)
        found = examine(board)
        assert found.verdict == "The NPU ran a model and passed, with caveats."
        assert found.to_record()["caveats"] == ["outputs only: no converter for the inner tensors"]


@pytest.mark.parametrize("stack", ["generic", "teflon"])
def test_a_delegate_that_is_not_the_stacks_own_proves_no_npu(board_of, stack):
    board = board_of("sim-imx95")
    board.stack = get_stack(stack)
    verdict = "The delegate ran a model correctly, but nothing shows that it used an NPU."
    assert examine(board).verdict == verdict


def test_a_pass_with_a_caveat_says_so():
    steps = Step("inference", ""), Step("parity", "ok", caveats=("outputs only",))
    found = Examination(steps, npu_delegate=True)
    assert str(found).endswith("outputs only\n\nThe NPU ran a model and passed, with caveats.")
    assert found.to_record()["caveats"] == ["outputs only"]


def test_nothing_is_left_on_the_board(board_of):
    board = board_of("sim-imx95", cache_mib=0)
    listing = "find /tmp/ /etc /lib/firmware /usr/lib /root -type f -exec cksum {} + | sort"
    before = board.link.run(listing).stdout
    assert examine(board).healthy
    assert board.link.run(listing).stdout == before
    assert {model.released for model in board._models} == {True}


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        ("ssh: connect to host 192.0.2.17 port 22", "192.0.2.17"),
        ("from 2001:db8::7334, and fe80::1%eth0", "db8"),
        ("from 2001:db8::7334, and fe80::1%eth0", "fe80"),
        ("eth0: MAC 00:04:9F:08:aa:01", "9F"),
        ("Linux version 6.6.52 (jo@build-7) #1", "build-7"),
        ("usb 1-1: SerialNumber: A50285BI", "A50285BI"),
        ("Serial#: 07106916", "07106916"),
        ("root=PARTUUID=5452574f-02 rw", "5452574f"),
        ("systemd[1]: Hostname set to <bench-4>.", "bench-4"),
        ("pulling registry.acme.com/ml:4", "acme"),
        ("/home/dana/net.tflite", "dana"),
        ("on Verdin-12345678_b, then", "12345678"),
        ("lab7 does not answer", "lab7"),
    ],
)
def test_what_is_redacted(text, secret):
    assert secret not in redact(text, ["verdin-12345678", "lab7"])


def test_what_a_vendor_needs_is_kept():
    text = (
        "[   12.345678] 10:41:07 neutron 4ab00004.imx95-neutron: Invalid ioctl. cmd=1075577096\n"
        "Galcore version 6.4.11.745085, BSP 6.12.34_2.1.0, ethosu_region@c0000000, npu@38500000\n"
        "/usr/lib/libvx_delegate.so, tflite::Subgraph::Add, https://eiq.nxp.com/repository"
    )
    assert redact(text, ["local", "imx"]) == text
