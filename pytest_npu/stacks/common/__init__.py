"""What TFLite, Python and Linux print, whichever NPU is in use."""

from pytest_npu.stacks.common import harmless, linux, tflite

#: These apply after the rules of the stacks.
RULES = (*harmless.RULES, *tflite.RULES, *linux.RULES)

#: What a program prints as it begins with a model, and what shows that it is well under way.
RUN_STARTS = ("STARTING!", "Loaded model ", "Loading external delegate from")
RUN_MARKS = (" delegated out of ", "Failed to allocate tensors", "failed to invoke")

#: Delegates whose counts say nothing about an NPU.
OTHER_DELEGATES = ("xnnpack", "flexdelegate", "gpudelegate", "ynnpack")

#: A converter's statistics: ``{npu}`` operators taken, of ``{total}`` or beside ``{cpu}``.
CONVERTER_COUNTS = (
    "Operator conversion ratio = {npu} / {total}",
    "CPU operators = {cpu} (*) NPU operators = {npu} (",
    "operations that will run on Edge TPU: {npu} Number of operations that will run on CPU: {cpu}",
)

#: An error concerns the NPU if a word in its line begins with one of these.
NPU_WORDS = (
    *("npu", "delegat", "tflite", "tensorflow", "litert", "remoteproc", "rproc"),
    *("neutron", "ethos", "galcore", "vsi_nn", "openvx", "ovx", "tim-vx"),
    *("teflon", "etnaviv", "rocket", "edgetpu", "apex", "gasket"),
)

#: A line with one of these log levels is not an error, whatever words follow.
ADVICE_LEVELS = ("info", "verbose", "warn", "w ", "w:", "note", "debug")
