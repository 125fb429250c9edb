"""What Mesa's Teflon delegate and the mainline kernel's NPU drivers print."""

from pytest_npu.stacks.common.remedies import FREE_MEMORY, INSPECT, open_device
from pytest_npu.stacks.rules import Rule

_REPORT = (
    "try a newer Mesa and kernel; TEFLON_DEBUG=verbose lists the operators, for a report to Mesa"
)

RULES = (
    Rule(
        "device-unavailable",
        "error",
        (
            "Couldn't open kernel device",
            "/dev/accel/accel#*Permission denied",
            "/dev/accel/accel#*No such file",
        ),
        "Teflon found no device of the rocket, ethosu or etnaviv driver",
        open_device("/dev/accel/accel0 or /dev/dri/renderD*")
        + "; the vendor's own kernel driver does not serve",
    ),
    Rule(
        "npu-timeout",
        "error",
        ("NPU job timed out", "recover hung GPU"),
        "a job did not finish and the driver reset the core; results from that time cannot be "
        "trusted",
        _REPORT,
    ),
    Rule(
        "npu-job-failed",
        "error",
        (
            "etnaviv*: AXI bus error",
            "MMU fault status",
            "MMU # fault addr",
            "MMU # fault (*) addr",
            "etna_cmd_stream_flush*submit failed",
        ),
        "the core reached for memory that it may not use, or the kernel refused the job",
        _REPORT,
    ),
    Rule(
        "out-of-memory",
        "error",
        ("DRM_IOCTL_ROCKET_CREATE_BO failed",),
        "the kernel could not make a buffer for the model",
        FREE_MEMORY,
        suspected=True,
    ),
    Rule(
        "graph-rejected",
        "error",
        (
            "Unsupported ML operation type",
            "gallium/*_ml*: Assertion",
            "teflon/tfl_device.c*: Assertion",
        ),
        "Mesa claimed an operator that its driver cannot compile",
        _REPORT,
    ),
    Rule(
        "cpu-fallback",
        "warning",
        ("v# unsupported in:",),
        "Teflon leaves an operator on the CPU",
        INSPECT,
    ),
)
