"""The operator suite that ``pytest-npu conformance`` runs."""
