"""What each simulated board is made of."""

from __future__ import annotations

from dataclasses import dataclass, replace

#: What Neutron takes, on the board up to BSP 6.6 and in the stand-in converter.
NEUTRON_OPERATORS = (
    *("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "ADD"),
    *("MAX_POOL_2D", "AVERAGE_POOL_2D", "PAD"),
)
#: The release and microcode hash of the stand-in converter, and of a driver that is not its match.
#: The hashes are made up, so that no real file passes for the stand-in's.
NEUTRON_VERSION, MICROCODE = "2.1.3", 0x51A10001
OTHER_NEUTRON_VERSION, OTHER_MICROCODE = "2.2.2", 0x51A10002


@dataclass(frozen=True)
class Processor:
    """A remote processor, as ``/sys/class/remoteproc`` lists it."""

    name: str
    #: Its driver and device, as the kernel log names them.
    device: str
    firmware: str
    read_only: bool = False


@dataclass(frozen=True)
class Hardware:
    """What one kind of simulated board has: its NPU stack, its devices and their limits."""

    stack: str
    model: str
    compatible: tuple[str, ...]
    soc_id: str
    revision: str
    hostname: str
    cpus: int
    bsp: str
    #: The NPU's place in the device tree, and its ``compatible``.
    node: tuple[str, str]
    delegate: str
    device: str
    driver: str
    platform_device: str
    #: The hardware number and the label of each interrupt.
    interrupts: tuple[tuple[int, str], ...]
    #: The NPU's own comes first.
    processors: tuple[Processor, ...] = ()
    #: The node's name, the address and the size.
    reserved_memory: tuple[str, int, int] | None = None
    #: The builtin operators that the delegate takes; ``None`` for every quantized one.
    operators: tuple[str, ...] | None = None
    #: Seconds from the last close of the device until its processor stops, if it does.
    suspend_delay: float | None = None


_CORTEX_M = "rproc-imx-rproc-fw"
_IMX95 = Hardware(
    stack="neutron",
    model="NXP i.MX95 19X19 board",
    compatible=("fsl,imx95-19x19-evk", "fsl,imx95"),
    soc_id="i.MX95",
    revision="2.0",
    hostname="imx95evk",
    cpus=6,
    bsp="6.6.52_2.2.0",
    node=("soc/imx95-neutron@4ab00004", "fsl,imx95-neutron"),
    delegate="/usr/lib/libneutron_delegate.so",
    device="/dev/neutron0",
    driver="neutron",
    platform_device="4ab00004.imx95-neutron",
    interrupts=((350, "imx-neutron-mailbox"),),
    processors=(
        Processor("neutron-rproc", "imx-neutron-rproc 4ab00000", "NeutronFirmware.elf", True),
        Processor("imx-rproc", "imx-rproc imx95-cm7", _CORTEX_M),
    ),
    reserved_memory=("neutron_memory", 0x1_0000_0000, 0x1_0000_0000),
    operators=NEUTRON_OPERATORS,
    suspend_delay=1,
)

HARDWARE = {
    "imx95": _IMX95,
    "imx95-bsp6.12": replace(_IMX95, bsp="6.12.34_2.1.0", operators=()),
    "imx93": Hardware(
        stack="ethos-u",
        model="NXP i.MX93 11X11 EVK board",
        compatible=("fsl,imx93-11x11-evk", "fsl,imx93"),
        soc_id="i.MX93",
        revision="1.1",
        hostname="imx93evk",
        cpus=2,
        bsp="6.6.52_2.2.0",
        node=("ethosu", "arm,ethosu"),
        delegate="/usr/lib/libethosu_delegate.so",
        device="/dev/ethosu0",
        driver="ethosu",
        platform_device="ethosu",
        interrupts=((54, "44230000.mailbox"),),
        processors=(Processor("imx-rproc", "imx-rproc remoteproc-cm33", _CORTEX_M),),
        reserved_memory=("ethosu_region", 0xC000_0000, 0x1000_0000),
    ),
    "imx8mp": Hardware(
        stack="vx",
        model="NXP i.MX8MPlus EVK board",
        compatible=("fsl,imx8mp-evk", "fsl,imx8mp"),
        soc_id="i.MX8MP",
        revision="1.1",
        hostname="imx8mpevk",
        cpus=4,
        bsp="6.6.52_2.2.0",
        node=("vipsi@38500000", "fsl,imx8-gpu"),
        delegate="/usr/lib/libvx_delegate.so",
        device="/dev/galcore",
        driver="galcore",
        platform_device="40000000.mix_gpu_ml",
        interrupts=((35, "galcore:0"), (45, "galcore:3d-1"), (57, "galcore:2d")),
    ),
}
