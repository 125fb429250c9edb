"""Another package adds an NPU stack, and the commands and the plugin take it up."""

import json
import os
import sys

import pytest

from fixtures.sketch import sketch
from pytest_npu.model.tflite.probe import probe_model

STACK = """
from pytest_npu.stacks import Compiler, Stack
from pytest_npu.stacks.rules import Rule

class Acme(Stack):
    name = "acme"
    custom_op = "AcmeBlob"
    rules = (Rule("npu-timeout", "error", ("acme: job # is stuck",), "the Acme core hangs"),)

    def compiler(self, model):
        return Compiler(self.name, "acmec", target="acme-1")

    def why_on_cpu(self, graph, op, *, converted):
        return f"Acme has no {op.name}"
"""


@pytest.fixture
def installed(pytester, monkeypatch):
    site = pytester.mkdir("site")
    (site / "acme_npu.py").write_text(STACK)
    (info := site / "acme_npu-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme-npu\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[pytest_npu.stacks]\nacme = acme_npu:Acme\n")
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    return site


def command(pytester, *words):
    return pytester.run(sys.executable, "-m", "pytest_npu", *words)


def test_inspect_and_explain_know_it(pytester, installed):
    (pytester.path / "m.tflite").write_bytes(sketch("a = TANH(x); b = ABS(a); y = EXP(b)").data)
    (pytester.path / "m_converted.tflite").write_bytes(sketch("b = AcmeBlob(x); y = EXP(b)").data)
    record = json.loads(command(pytester, "inspect", "m_converted.tflite", "--json").stdout.str())
    assert (record["compiler"]["name"], record["delegation"]["npu_ops"]) == ("acmec", 2)
    pytester.makefile(".log", run="acme: job 7 is stuck")
    assert "the Acme core hangs" in command(pytester, "explain", "run.log").stdout.str()


def test_a_profile_can_name_it(pytester, installed):
    (pytester.mkdir("board-configs") / "acme.yaml").write_text("extend: sim-imx95\nstack: acme\n")
    (pytester.path / "m.tflite").write_bytes(probe_model().data)
    pytester.makepyfile(
        """
        import pytest

        @pytest.mark.requires_delegation(min_ratio=1)
        def test_model(npu_interpreter):
            npu_interpreter("m.tflite")
        """
    )
    result = pytester.runpytest_subprocess("--board", "acme", "--npu-fault", "rejects:ADD")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*ADD #2: Acme has no ADD*"])


def test_a_broken_one_is_named(pytester, installed):
    (installed / "acme_npu.py").write_text("import no_such_sdk")
    pytester.makefile(".log", run="hello")
    result = command(pytester, "explain", "run.log")
    assert result.ret == 2
    result.stderr.fnmatch_lines(["*acme = acme_npu:Acme cannot be loaded*no_such_sdk*"])
