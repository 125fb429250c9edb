"""The three NPUs: what each takes, prints, and does to its remote processor."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from typing import ClassVar

from . import abi
from .delegate import Partition
from .formats import MICROCODE_HEADER, MICROCODE_MARK, STAND_IN_MARK, program_name, unpack_program
from .graph import Graph, Op
from .kernel import PROGRAMS
from .npu import Npu, Symptom, Unrunnable
from .remoteproc import SimRemoteproc
from .steps import Idle, NodeRunner

_NEUTRON = "neutron 4ab00004.imx95-neutron"
_JOB_FAILED = (
    "fail to create neutron inference job",
    "Error: component='Neutron Driver', category='internal fault', code=442",
)
_MISMATCH = "Warning: microcode version mismatch! {found:#x} (expected {expected:#x})"
_SUMMARY = "{} nodes delegated out of {} nodes with {} partitions."


class SimNeutron(Npu):
    """The i.MX 95's NPU, with its delegate's messages."""

    node_name = "NeutronDelegate"
    custom_op = "NeutronGraph"
    symptoms: ClassVar[Mapping[str, Symptom]] = {
        "no-device": Symptom(output=("Failed to open /dev/neutron0: {reason}",)),
        "ioctl-mismatch": Symptom(
            output=_JOB_FAILED,
            kernel=(f"{_NEUTRON}: Invalid ioctl. cmd=1075577096, arg=549719032088",),
        ),
        "npu-timeout": Symptom(
            output=_JOB_FAILED[1:], kernel=(f"{_NEUTRON}: neutron is not ready, timeout",)
        ),
    }
    _announced = False

    def power_up(self) -> None:
        processor = SimRemoteproc(self.kernel, 0)
        if processor.get("state") == "offline":
            try:
                processor.boot()
            except OSError:
                self.kernel.log(f"{_NEUTRON}: could not boot a remote processor")
                raise

    def takes(self, graph: Graph, op: Op) -> bool:
        return super().takes(graph, op) and graph.tensor(op.outputs[0]).type != abi.INT16

    def announce(self, delegated: int, total: int, partitions: int) -> None:
        # The real library says this once in a process.
        if not SimNeutron._announced:
            SimNeutron._announced = True
            summary = _SUMMARY.format(delegated, total, partitions)
            self.say(f"INFO: NeutronDelegate delegate: {summary}", "")
        if self.kernel.spec["operators"] == []:
            line = "INFO: Neutron delegate version: v1.0.0-be8bf399, {}zerocp enabled."
            copies = os.environ.get("NEUTRON_ENABLE_ZERO_COPY") == "0"
            self.say(*[line.format("non-" if copies else "")] * partitions, stream=1)

    def compiled(self, graph: Graph, op: Op) -> NodeRunner:
        inputs = [n for n in op.inputs if graph.tensor(n).allocation_type != abi.CONSTANT]
        constants = [graph.tensor(n).content() for n in op.inputs if n not in inputs]
        microcode, weights, *_ = [*constants, b"", b""]
        mark, found = MICROCODE_HEADER.unpack_from(microcode.ljust(MICROCODE_HEADER.size))
        if mark != MICROCODE_MARK:
            corrupted = f"Error: corrupted microcode! {int.from_bytes(mark, 'little'):#x}"
            return Unrunnable(self, graph, op, Symptom(output=(corrupted,)))
        if found != self.kernel.spec["microcode"]:
            self.say(_MISMATCH.format(found=found, expected=self.kernel.spec["microcode"]))
        if not microcode.startswith(STAND_IN_MARK, MICROCODE_HEADER.size):
            reason = "A simulated Neutron cannot run real microcode: give it the source model, "
            return Unrunnable(
                self, graph, op, Symptom(f"{reason}and convert that with --npu-convert.")
            )
        return self.interpret(graph, op, inputs, weights)

    def before_job(self, partition: Partition) -> None:
        if "microcode-mismatch" in self.faults:
            found, expected = self.kernel.spec["microcode"], self.kernel.spec["other_microcode"]
            raise self.show(Symptom(output=(_MISMATCH,)), found=found, expected=expected)


_ETHOS_FAILED = "Failed to invoke ethos_u op."


class SimEthosU(Npu):
    """The i.MX 93's NPU, which a remote processor drives."""

    node_name = "EthosuDelegate"
    custom_op = "ethos-u"
    symptoms: ClassVar[Mapping[str, Symptom]] = {
        "no-device": Symptom("Failed to create ethos_u driver."),
        "ioctl-mismatch": Symptom(
            _ETHOS_FAILED,
            kernel=("ethosu ethosu: Invalid ioctl. cmd=1075577096, arg=549719032088",),
        ),
        "microcode-mismatch": Symptom(_ETHOS_FAILED, console=("E: NPU arch mismatch.",)),
        "npu-timeout": Symptom("Ethos_u inference failed"),
    }
    #: Ethos-U65 with 256 MACs, as bytes 8 to 11 of a command stream give it.
    _CONFIGURATION = 0x10003008

    def greet(self) -> None:
        settings = {"device_name": "/dev/ethosu0", "timeout": "60000000000", **self.options}
        self.say(*(f"INFO: Ethosu delegate: {k} set to {v}." for k, v in settings.items()))

    def power_up(self) -> None:
        processor = SimRemoteproc(self.kernel, 0)
        try:
            processor.set_firmware("ethosu_firmware")
        except OSError:
            self.kernel.log("ethosu ethosu: can't change firmware or remote processor is running")
        else:
            processor.boot()

    def interrupt_label(self) -> str:
        return "44230000.mailbox"

    def announce(self, delegated: int, total: int, partitions: int) -> None:
        self.say(f"INFO: EthosuDelegate: {_SUMMARY.format(delegated, total, partitions)}")

    def compiled(self, graph: Graph, op: Op) -> NodeRunner:
        stream, weights, *_ = [*(graph.tensor(n).content() for n in op.inputs[:2]), b"", b""]
        configuration = int.from_bytes(stream[8:12], "little")
        if configuration != self._CONFIGURATION:
            macs = f"npu.macs_per_cc=8, optimizer.macs_per_cc={configuration & 15}"
            console = (f"E: NPU config mismatch. {macs}",)
            return Unrunnable(self, graph, op, Symptom(_ETHOS_FAILED, console=console))
        listed = [graph.tensor(n).label for n in op.inputs[4:] + op.outputs]
        name = program_name(stream, weights, op.number, listed)
        if not self.kernel.exists(f"{PROGRAMS}/{name}"):
            reason = "A simulated Ethos-U runs Vela's output only through the model that it was "
            return Unrunnable(self, graph, op, Symptom(f"{reason}made from: pass that as source=."))
        with open(f"{self.kernel.root}{PROGRAMS}/{name}", "rb") as file:
            inputs, outputs, model = unpack_program(file.read())
        # The runtime orders nodes and keeps tensors alive by what each node lists.
        op = graph.relist(op, [n for n in inputs if n not in op.inputs], outputs)
        return self.interpret(graph, op, inputs, model) if model else Idle(graph, op)

    def before_job(self, partition: Partition) -> None:
        # A Cortex-M33 that was stopped, or runs something else, never answers.
        processor = SimRemoteproc(self.kernel, 0)
        if (processor.get("state"), processor.get("firmware")) != ("running", "ethosu_firmware"):
            raise self.show(self.symptoms["npu-timeout"])

    def after_job(self, partition: Partition, seconds: float) -> None:
        if self.options.get("enable_cycle_counter") in ("true", "1"):
            self.say(f"Ethos-u cycle counter: {round(seconds * 1e9)}", stream=1)


_GALCORE_HANG = ("[galcore]: GPU[1] core0 hang, automatic recovery.", "[galcore]: recovery done")


class SimVx(Npu):
    """The i.MX 8M Plus's NPU, whose delegate can use the GPU too."""

    node_name = "Vx Delegate"
    symptoms: ClassVar[Mapping[str, Symptom]] = {
        "no-device": Symptom(output=("[     1] FATAL: Failed to open device, errno={reason}.",)),
        "ioctl-mismatch": Symptom(
            "Failed to verify graph",
            (
                "[     1] HAL user version: 6.4.6.345497",
                "[     2] HAL kernel version: 6.4.8.415784",
            ),
        ),
        "microcode-mismatch": Symptom("Failed to verify graph"),
        "npu-timeout": Symptom("Failed to run graph", kernel=_GALCORE_HANG),
        # There is no remote processor to crash, so the core itself does.
        "remoteproc-crash": Symptom("Failed to run graph", kernel=_GALCORE_HANG),
    }
    _OPTIONS = (
        *("allowed_cache_mode", "device num", "allowed_builtin_code"),
        *("error_during_init", "error_during_prepare", "error_during_invoke"),
    )
    _COMPILE_SECONDS, _COMPILE_SECONDS_PER_OP, _COMPILE_SECONDS_AT_MOST = 0.03, 0.003, 1

    def greet(self) -> None:
        settings = ((name, self.options.get(name, "0")) for name in self._OPTIONS)
        self.say(*(f"INFO: Vx delegate: {name} set to {value}." for name, value in settings))

    def interrupt_label(self) -> str:
        on_gpu = os.environ.get("USE_GPU_INFERENCE") == "1" or "gpu" in self.faults
        return "galcore:0" if on_gpu else "galcore:3d-1"

    def choose(self, graph: Graph, plan: list[Op]) -> list[NodeRunner]:
        for op in plan:
            if op.is_custom or op.name in self.faults.get("rejects", ()):
                self.say(f"WARNING: Fallback unsupported op {op.code} to TfLite")
        return super().choose(graph, plan)

    def before_job(self, partition: Partition) -> None:
        if partition.cold:
            seconds = self._COMPILE_SECONDS_PER_OP * len(partition.steps)
            seconds += self._COMPILE_SECONDS * partition.leads
            time.sleep(min(seconds, self._COMPILE_SECONDS_AT_MOST))


VENDORS: dict[str, type[Npu]] = {"neutron": SimNeutron, "ethos-u": SimEthosU, "vx": SimVx}
