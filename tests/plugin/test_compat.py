"""What `compat` assumes of pytest's and xdist's private names, and that we can do without them."""

import runpy
import subprocess
import sys
from types import SimpleNamespace

import pytest
from xdist.scheduler import Scheduling
from xdist.workermanage import WorkerController

import pytest_npu
from pytest_npu.plugin import compat
from pytest_npu.plugin.scheduler import BoardScheduling


@pytest.fixture(autouse=True)
def _no_other_plugins(monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")


def test_declared_options_and_ini_keys(pytester):
    pytester.makeini("[pytest]\nmine = 1\nnobodys = 2")
    pytester.makeconftest("""
        def pytest_addoption(parser):
            parser.addoption("--plain", dest="stored")
            parser.getgroup("group").addoption("--grouped")
            parser.addini("mine", "")
    """)
    config = pytester.parseconfig()
    assert {"--plain", "stored", "--grouped"} <= compat.declared_options(config._parser)
    assert "mine" in compat.declared_ini_keys(config._parser)
    assert compat.unknown_ini_keys(config) == ["nobodys"]


def test_the_first_conftests_are_looked_for_where_we_say(pytester):
    class Plugin:
        def pytest_load_initial_conftests(self, early_config):
            compat.look_for_conftests_in(early_config, ["deep"])

    pytester.makepyfile(**{"deep/conftest": "def pytest_addoption(parser): parser.addini('x', '')"})
    pytester.plugins.append(Plugin())
    assert "x" in compat.declared_ini_keys(pytester.parseconfig()._parser)


def test_the_root_is_chosen_again_from_the_paths_to_test(pytester):
    ini = pytester.mkdir("inner") / "pytest.ini"
    ini.touch()
    config = pytester.parseconfig()
    config.option.file_or_dir = ["inner"]
    assert compat.root_and_ini(config) == (ini.parent, ini) != (config.rootpath, config.inipath)


def test_parameters_and_skip_markers(pytester):
    items = pytester.getitems("""
        import pytest
        @pytest.mark.xfail
        @pytest.mark.parametrize("n", [pytest.param(7, marks=pytest.mark.skipif("1", reason=""))])
        def test_skipped(n): pass
        @pytest.mark.skipif("0", reason="")
        def test_plain(): pass
        @pytest.mark.skipif("not python", reason="")
        def test_wrong(): pass
    """)
    assert [compat.parameter(item, "n") for item in items] == [7, None, None]
    assert [mark.name for mark in compat.parameter_marks(items[0])] == ["skipif"]
    assert [compat.is_skipped(item) for item in items] == [True, False, False]


def test_collecting_calls_the_hooks(pytester):
    module, seen = pytester.getmodulecol("def test_one(): pass"), []

    class Plugin:
        def pytest_itemcollected(self, item):
            seen.append(item)

    module.config.pluginmanager.register(Plugin())
    assert list(compat.collect(module)) == seen != []


def test_fixtures_are_seen_and_torn_down(pytester):
    item = pytester.getitem("""
        import pytest
        @pytest.fixture
        def state():
            yield (state := ["up"])
            state[0] = "down"
        def test_func(state): pass
    """)
    item.ihook.pytest_runtest_setup(item=item)
    assert ["up"] in (values := list(compat.fixture_values(item)))
    compat.tear_down(item.session, None)
    assert ["down"] in values


def test_reports_output_and_junit(pytester):
    pytester.makeconftest("""
        import pytest
        from pytest_npu.plugin import compat
        @pytest.hookimpl(wrapper=True, tryfirst=True)
        def pytest_runtest_makereport(item, call):
            report = yield
            if call.when == "call" and item.name == "test_restyled":
                assert compat.crash(report).message == "ValueError: raw"
                report.longrepr = compat.failure_without_traceback(item, "Ours", "one\\ntwo")
            if call.when == "call" and item.name == "test_not_excused":
                assert compat.xfail_reason(report) == "known"
                compat.fail_despite_xfail(report)
            return report
        def pytest_runtest_setup(item):
            if item.name == "test_skipped":
                with compat.uncaptured(item.config):
                    print("shown at once")
                raise compat.skip("why")
        @pytest.hookimpl(trylast=True)
        def pytest_sessionfinish(session):
            compat.add_junit_properties(session.config, [("late", "yes")])
    """)
    pytester.makepyfile(
        test_it="""
        import pytest
        def test_skipped(): pass
        def test_restyled(): raise ValueError("raw")
        @pytest.mark.xfail(reason="known")
        def test_not_excused(): assert False
        """
    )
    result = pytester.runpytest_inprocess("-ra", "--junitxml=j.xml")
    result.assert_outcomes(failed=2, skipped=1)
    shown = ["*shown at once", "E   one", "E   two", "test_it.py:3: Ours", "SKIP*test_it.py:2: why"]
    result.stdout.fnmatch_lines([*shown, "FAILED test_it.py::test_restyled - one*"])
    assert '<property name="late" value="yes"' in (pytester.path / "j.xml").read_text()


def test_xdists_node_and_scheduler(pytester):
    config = pytester.parseconfigure("-p", "xdist.plugin")
    manager = SimpleNamespace(specs=[None], testrunuid="run")
    node, sent = WorkerController(manager, SimpleNamespace(id="gw3"), config, None), []
    node.sendcommand = lambda name, **given: sent.append((name, given))
    assert compat.worker_input(node)["workerid"] == "gw3"
    assert compat.worker_input(config) is None
    node.send_runtest_some([4])
    assert (sent, node.shutting_down) == ([("runtests", {"indices": [4]})], False)
    node.shutdown()
    assert node.shutting_down
    assert {name for name in vars(Scheduling) if name[0] != "_"} <= set(vars(BoardScheduling))


def test_a_worker_and_only_a_worker_has_input(pytestconfig, worker_id):
    assert bool(compat.worker_input(pytestconfig)) == (worker_id != "master")


#: Runs pytest three times. With "gone" or "changed", each private name is so for our code alone,
#: since pytest itself still needs it.
RUN_WITHOUT = """
import sys, types
import pytest
from _pytest import junitxml, skipping, terminal
from _pytest._code import code
from _pytest.assertion.rewrite import AssertionRewritingHook
from _pytest.config import findpaths
from _pytest.outcomes import Skipped

how, asked = sys.argv[1], set()

def hide(owner, name):
    if isinstance(owner, types.ModuleType):
        owner.__class__ = owner = type("Module", (type(owner),), {})
    original = vars(owner).get(name)
    def get(self):
        if sys._getframe(1).f_globals["__name__"].startswith("pytest_npu"):
            asked.add(name)
            if how == "changed" and name != "workerinput":
                return lambda *, new_argument: None
        elif name in vars(self):
            return vars(self)[name]
        elif original:
            return original.__get__(self)
        raise AttributeError(name)
    setattr(owner, name, property(get, lambda self, value: vars(self).update({name: value})))

def new_skipped(self, *args, old=Skipped.__init__, **keywords):
    if keywords and sys._getframe(1).f_globals["__name__"].startswith("pytest_npu"):
        asked.update(keywords)
        raise TypeError("unexpected keyword")
    old(self, *args, **keywords)

Skipped.__init__ = new_skipped
for owner, names in {
    AssertionRewritingHook: "_must_rewrite",
    pytest.Parser: "_anonymous _groups _inidict",
    pytest.Config: "_get_unknown_ini_keys known_args_namespace workerinput",
    pytest.Session: "_setupstate genitems",
    pytest.Function: "callspec funcargs",
    terminal.TerminalReporter: "stats",
    junitxml.LogXML: "add_global_property",
    findpaths: "determine_setup",
    skipping: "evaluate_skip_marks",
    code: "ReprEntry ReprExceptionInfo ReprFileLocation ReprTraceback",
}.items():
    for name in names.split():
        hide(owner, name)

assert pytest.main(["test_plain.py"]) == 0
assert not {"pydantic", "numpy"} & set(sys.modules)
assert not [name for name in sys.modules if name.startswith("pytest_npu.board")]
reports = ["--npu-artifacts", ".", "--npu-report=r.json", "--junitxml=j.xml"]
assert pytest.main(["test_plain.py", "test_npu.py", *reports]) == 0
assert pytest.main(["-o", "npu_models=../*.tflite"]) == 0
print("asked for", *sorted(asked))
"""


@pytest.mark.parametrize("how", ["gone", "changed"])
def test_a_run_without_a_board_survives_without_the_private_names(tmp_path, monkeypatch, how):
    monkeypatch.setenv("PYTEST_PLUGINS", "pytest_npu.plugin")
    (tmp_path / "model.tflite").touch()
    (folder := tmp_path / "project").mkdir()
    (folder / "pytest.ini").write_text("[pytest]\nnobodys = 1")
    (folder / "test_plain.py").write_text("def test_plain(): pass")
    (folder / "test_npu.py").write_text(
        "import pytest\n@pytest.mark.requires_delegation\n@pytest.mark.parametrize('n', [1])\n"
        "def test_npu(npu_interpreter, n): assert False"
    )
    command = [sys.executable, "-c", RUN_WITHOUT, how]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "npu: 1 test skipped; no board is named" in done.stdout
    assert "1 passed, 4 skipped" in done.stdout
    asked = set(done.stdout.rpartition("asked for")[2].split())
    assert {"_must_rewrite", "_inidict", "_use_item_location", "determine_setup"} <= asked
    assert {"_get_unknown_ini_keys", "genitems", "callspec", "add_global_property"} <= asked


def test_pytest_does_not_rewrite_our_asserts():
    hook = next(finder for finder in sys.meta_path if hasattr(finder, "mark_rewrite"))
    hook.mark_rewrite("pytest_npu.not_loaded", "someone_else")
    assert "pytest_npu.not_loaded" in hook._must_rewrite
    runpy.run_path(pytest_npu.__file__, run_name="pytest_npu")
    assert hook._must_rewrite & {"pytest_npu.not_loaded", "someone_else"} == {"someone_else"}
