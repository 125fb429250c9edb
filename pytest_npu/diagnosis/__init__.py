"""From the text of a runtime, kernel or console to findings, root cause first."""

from pytest_npu.diagnosis.matcher import Diagnosis, diagnose, summary_count
from pytest_npu.diagnosis.neighbours import without_neighbours
from pytest_npu.diagnosis.ranking import ABOUT_DELEGATION, is_proof, most_relevant, rank

__all__ = [
    "ABOUT_DELEGATION",
    "Diagnosis",
    "diagnose",
    "is_proof",
    "most_relevant",
    "rank",
    "summary_count",
    "without_neighbours",
]
