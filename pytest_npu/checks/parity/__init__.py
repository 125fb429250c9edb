"""Whether the NPU gives the reference's results. docs/how-parity-works.md explains the method.

``check`` drives three steps. ``measure/`` runs the samples of ``inputs/`` on the NPU and on the
``reference/``, and sums them up as plain ``measurements``. ``decide`` turns those into a status.
``render`` writes the result and its message.
"""

from pytest_npu.checks.parity.check import compare
from pytest_npu.checks.parity.recorded import InferenceAudit
from pytest_npu.checks.parity.result import Parity, TensorParity

__all__ = ["InferenceAudit", "Parity", "TensorParity", "compare"]
