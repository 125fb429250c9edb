"""A project that has markers, fixtures and options of its own under our names."""

import pytest

SETTINGS = """
[pytest]
addopts = -p helpers --strict-markers
markers =
    only_on(system): run on this operating system
    requires_parity: the serial port needs a parity bit
npu_baseline = their own words
"""
CONFTEST = """
import pytest
def pytest_addoption(parser):
    parser.addoption("--npu-host", default="theirs")
    parser.addoption("--npu-report", action="store_true", dest="verbose_npu")
    parser.addini("npu_baseline", "theirs")
def pytest_configure(config):
    config.addinivalue_line("markers", "xfail_on: theirs")
@pytest.fixture
def npu_session(): return "theirs"
"""
HELPERS = """
import pytest
@pytest.fixture
def remoteproc(): return "theirs"
"""
TESTS = """
@pytest.mark.only_on("linux")
@pytest.mark.xfail_on(python=(3, 8))
@pytest.mark.requires_parity("even", bits=8)
def test_markers(): pass
@pytest.mark.only_on("imx93")
def test_a_name_that_we_know(): pass
def test_fixtures(remoteproc, npu_session): assert remoteproc == npu_session == "theirs"
def test_options(pytestconfig):
    assert pytestconfig.getoption("--npu-host") == "mine"
    assert pytestconfig.getoption("--npu-report") is True
    assert pytestconfig.getini("npu_baseline") == "their own words"
@pytest.mark.only_on("linux")
def test_both(npu_board): pass
@only_on("imx93")
def test_our_choice_of_board(npu_board): pass
@requires_parity(max_steps=0)
def test_our_gate(npu_interpreter):
    npu = npu_interpreter(MODEL)
    import numpy
    npu.run(*(numpy.full(x.shape, 99, x.dtype) for x in zeros(npu)))
"""


@pytest.mark.parametrize(
    ("board", "ours"),
    [
        ([], ["skipped"] * 3),
        (["--board=sim-imx95", "--npu-fault=zero-output"], ["passed", "skipped", "failed"]),
    ],
    ids=["no board", "a board"],
)
def test_they_stay_the_projects_and_no_gate_is_lost(project, board, ours):
    for name, text in {
        "pytest.ini": SETTINGS,
        "conftest.py": CONFTEST,
        "helpers.py": HELPERS,
    }.items():
        project.write(name, text)
    project.tests(TESTS)
    result = project.run("--npu-host", "mine", "--npu-report", *board)
    assert list(result.outcomes.values()) == ["passed"] * 4 + ours, result.text


def test_the_value_of_an_option_hides_no_conftest(project):
    project.write("pytest.ini", "[pytest]\ntestpaths = checks")
    project.write("checks/conftest.py", "def pytest_addoption(parser): parser.addoption('--own')")
    project.write("artifacts/keep", "")
    project.tests("def test_it(): pass", "checks/test_it.py")
    assert project.run("--npu-artifacts", "artifacts", "--own=1").ret == 0
    assert "--npu-artifacts" in project.run("--help").text


def test_a_conftest_may_load_the_plugin(project, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    project.write("conftest.py", "pytest_plugins = ['pytest_npu.plugin']")
    project.tests("def test_it(npu_board): pass")
    assert project.run("--npu-board=sim-imx95").outcomes == {"test_it": "passed"}
