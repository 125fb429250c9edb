"""``env`` reaches the dynamic loader, as real shared libraries show."""

import os
import shutil
import signal
import subprocess

import numpy as np
import pytest

from fixtures.agent import doubler, running, start
from fixtures.processes import eventually
from pytest_npu.errors import BoardError, RuntimeCrash
from pytest_npu.runtime import LoadOptions

SOURCES = {
    "answer": "int answer(void) { return 42; }",
    "hello": '__attribute__((constructor)) void hello(void) { printf("%s\\n", getenv("WORD")); }',
    "fatal": '__attribute__((constructor)) void die(void) { puts("dying"); abort(); }',
}
ASK = "print(ctypes.CDLL('libanswer.so').answer())"


@pytest.fixture(scope="module")
def libraries(tmp_path_factory, lacking):
    if not shutil.which("cc"):
        lacking("a C compiler")
    folder = tmp_path_factory.mktemp("libraries")
    for name, source in SOURCES.items():
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / f"lib{name}.so"]
        text = f"#include <stdio.h>\n#include <stdlib.h>\n{source}"
        subprocess.run(command, input=text, text=True, check=True)
    return folder


def output_of(agent, **env):
    with agent.open(doubler(), LoadOptions(env=env)) as interpreter:
        interpreter.allocate_tensors()
        assert interpreter.run(np.ones((1, 4), np.float32))[0][0, 0] == 2
    return interpreter.output


def test_the_library_path_is_searched_for_that_model_alone(agent, libraries):
    assert output_of(agent, LD_LIBRARY_PATH=libraries, AT_LOAD=ASK).startswith("42\n")
    with pytest.raises(BoardError, match="cannot open shared object file"):
        output_of(agent, AT_LOAD=ASK)


def test_a_preloaded_library_sees_the_other_variables(agent, libraries):
    assert "hello" in output_of(agent, LD_PRELOAD=libraries / "libhello.so", WORD="hello")


def test_only_a_loader_variable_costs_a_new_python(agent):
    assert "imported" not in output_of(agent, AT_IMPORT="print('imported')")
    assert "imported" in output_of(agent, AT_IMPORT="print('imported')", LD_BIND_NOW=1)


def test_a_library_that_is_missing_or_fatal_is_named(agent, libraries):
    with pytest.raises(BoardError, match=r"(?s)library of LD_PRELOAD.*libabsent\.so"):
        output_of(agent, LD_PRELOAD="libabsent.so")
    with pytest.raises(RuntimeCrash, match=r"(?s)start with LD_PRELOAD.*SIGABRT.*Check LD_PRE"):
        output_of(agent, LD_PRELOAD=libraries / "libfatal.so")


def test_the_new_python_dies_with_the_agent(tmp_path):
    env = {"LD_BIND_NOW": 1, "AT_LOAD": "print(os.getpid(), os.getppid())"}
    with start(tmp_path) as agent:
        interpreter = agent.open(doubler(), LoadOptions(env=env))
        child, parent = map(int, interpreter.output.split()[:2])
        os.kill(parent, signal.SIGKILL)
        assert eventually(lambda: not running(child))


def test_a_profiles_variables_work_on_the_npu_and_the_cpu(project, libraries):
    env = f"{{LD_LIBRARY_PATH: '{libraries}', LD_PRELOAD: libhello.so, WORD: preloaded}}"
    project.write("board-configs/mine.yaml", f"extend: sim-imx95\nenv: {env}")
    project.tests("""
        @requires_delegation()
        def test_npu(npu_interpreter): npu_interpreter(MODEL)
        def test_cpu(cpu_interpreter): cpu_interpreter(MODEL)
    """)
    result = project.run("--board=mine")
    assert result.ret == 0
    assert ["preloaded" in row["npu"]["logs"]["output"] for row in result.rows] == [True, True]
