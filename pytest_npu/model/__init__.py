"""A model's graph, in terms that do not depend on its file format."""

from pytest_npu.model.graph import Operator, Signature, Subgraph, Tensor, Trait
from pytest_npu.model.model import Model

__all__ = ["Model", "Operator", "Signature", "Subgraph", "Tensor", "Trait"]
