"""Watching a program that is not ours use the NPU's delegate.

``build_tap`` compiles ``tap.c`` for the board, ``environment`` has a program load it, and
``read_record`` opens the folder that it wrote.
"""

from pytest_npu.tap.build import NoCompiler, build_tap, environment
from pytest_npu.tap.identity import Fingerprint, fingerprint
from pytest_npu.tap.reader import read_record
from pytest_npu.tap.record import FailedLoad, GraphRun, PartitionRun, Record, SampledInference

__all__ = [
    "FailedLoad",
    "Fingerprint",
    "GraphRun",
    "NoCompiler",
    "PartitionRun",
    "Record",
    "SampledInference",
    "build_tap",
    "environment",
    "fingerprint",
    "read_record",
]
