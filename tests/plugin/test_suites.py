"""``--npu-models``, through pytest."""

import re
import shutil

import numpy as np
import pytest

from pytest_npu.plugin.suites_advice import reword
from pytest_npu.report.record import RunRecord

CHECKS = ("delegation", "parity", "latency")
GLOB = ("--npu-models", "models/*")


def collected(workspace, *arguments):
    result = workspace.runpytest_subprocess("--collect-only", "-q", *arguments)
    return [line for line in result.outlines if "::" in line]


def ids(*files):
    return [f"{file}::{check}" for file in files for check in CHECKS]


@pytest.fixture
def crowded(workspace):
    """Also a model where pytest does not look, a file that is no model, and a test in Python."""
    shutil.copy("models/digits.tflite", workspace.mkdir("build") / "b c.tflite")
    (workspace.path / "models/labels.txt").touch()
    workspace.makepyfile(test_own="def test_own(): pass")
    return workspace


def test_each_model_gets_three_tests_once(crowded):
    found = collected(crowded, *GLOB, "--npu-models", "build", "--npu-models", "**/dig*.tflite")
    expected = [*ids("build/b c.tflite", "models/digits.tflite"), "test_own.py::test_own"]
    assert sorted(found) == sorted(expected)


def test_a_glob_that_the_shell_expanded_loses_no_model(crowded):
    found = collected(crowded, "--npu-models", "build/b c.tflite", "models/digits.tflite")
    assert sorted(found) == sorted(ids("build/b c.tflite", "models/digits.tflite"))


def test_a_node_id_picks_one_test(crowded):
    picked = "build/b c.tflite::parity"
    assert collected(crowded, "--npu-models", "*/*.tflite", picked) == [picked]


def test_globs_of_the_ini_file_give_way_to_arguments(crowded):
    crowded.makeini("[pytest]\ntestpaths = test_own.py\nnpu_models = models/*.tflite")
    assert collected(crowded) == ["test_own.py::test_own", *ids("models/digits.tflite")]
    assert collected(crowded, "test_own.py") == ["test_own.py::test_own"]


def test_a_glob_that_matches_nothing_is_an_error(workspace):
    result = workspace.runpytest_subprocess("--board=sim-imx95", *GLOB, "--npu-models=modles/*")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*modles/[*]' matches no model*"])


def test_each_threshold_fails_its_own_test(workspace):
    for name in ("ratio", "steps", "slow"):
        shutil.copy("models/digits.tflite", f"models/{name}.tflite")
    (workspace.path / "models/pointer.tflite").write_text("version https://git-lfs.github.com/")
    workspace.makepyprojecttoml("""
        [tool.pytest-npu.models]
        "ratio.*" = {min_ratio = 1}
        "steps.*" = {parity = {max_steps = 0}}
        "slow.*" = {max_ms = 0.00001, num_threads = 2}
        "pointer.*" = {checks = "delegation"}
        "digits.*" = {only_on = "imx93"}
    """)
    result = workspace.runpytest_subprocess("--board=sim-imx95", *GLOB, "--npu-report=run.json")
    result.assert_outcomes(passed=6, failed=4, skipped=3)
    red = {test.id: test for test in RunRecord.load(workspace.path / "run.json").tests if test.red}
    assert {key: [f.id for f in t.findings if f.severity == "error"] for key, t in red.items()} == {
        "models/pointer.tflite::delegation": [],
        "models/ratio.tflite::delegation": ["low-delegation"],
        "models/slow.tflite::latency": ["too-slow"],
        "models/steps.tflite::parity": ["parity-mismatch"],
    }
    assert red["models/slow.tflite::latency"].models[0].num_threads == 2
    result.stdout.fnmatch_lines(["*_ delegation of pointer.tflite _*", "*git lfs pull*"])


def test_a_silent_fallback_fails_all_three_unless_allowed_or_converted(workspace):
    for name in ("allowed", "fixed"):
        shutil.copy("models/digits.tflite", f"models/{name}.tflite")
    workspace.makepyprojecttoml("""
        [tool.pytest-npu.models]
        "allowed.*" = {min_ratio = 0, checks = ["delegation", "latency"]}
        "fixed.*" = {convert = true, min_ratio = 0.9}
    """)
    result = workspace.runpytest_subprocess("--board=sim-imx95-bsp6.12", *GLOB)
    result.assert_outcomes(passed=5, failed=3)
    assert result.stdout.str().count("FAILED models/digits.tflite::") == 3


def test_a_failure_advises_the_settings_rather_than_python(workspace):
    for name in ("steps", "slow", "later"):
        shutil.copy("models/digits.tflite", f"models/{name}.tflite")
    workspace.makepyprojecttoml("""
        [tool.pytest-npu.models]
        "digits.*" = {checks = "delegation"}
        "steps.*" = {checks = "parity", convert = true, parity = {max_steps = 0}}
        "slow.*" = {checks = "latency", convert = true, max_ms = 0.00001}
        "later.*" = {checks = "parity", skip = "not quantized"}
    """)
    options = ("--board=sim-imx95-bsp6.12", "--npu-report=run.json", "-rs")
    result = workspace.runpytest_subprocess(*GLOB, *options)
    result.assert_outcomes(failed=3, skipped=1)
    text, record = result.stdout.str(), (workspace.path / "run.json").read_text()
    assert 'max_ms under [tool.pytest-npu.models."slow.tflite"] in pyproject.toml' in text
    assert "would pass with parity.max_steps = " in text and "not quantized" in text
    assert "min_ratio = 0 allows" in record
    assert not re.search(r"(min_ratio|max_steps|source)=|blame\(\)", text + record)


@pytest.mark.parametrize(
    ("python", "toml"),
    [
        ("pass source=, or give expected= outputs", "set source, or give parity.expected outputs"),
        ("there is none; pass `source=`", "there is none; set `source`"),
        (
            "inner=False, or reference='board'.",
            'parity.inner = false, or parity.reference = "board".',
        ),
        (
            "with atol=1e-05, min_snr_db=-2.5.",
            "with parity.atol = 1e-05, parity.min_snr_db = -2.5.",
        ),
        ("per_output={0: {'ignore': True}}", 'parity.per_output = {"0" = {"ignore" = true}}'),
        ("check it with assert_parity()", "check it with the parity check"),
        ("vela --source=a runs/seed=1/x cma=64M", "vela --source=a runs/seed=1/x cma=64M"),
        (
            "  seen     seed=1\n           by=2\n  remedy   by='ops'",
            '  seen     seed=1\n           by=2\n  remedy   by = "ops"',
        ),
    ],
)
def test_arguments_are_spelt_as_settings(python, toml):
    assert reword(python) == toml


def test_models_in_addopts_are_skipped_with_no_board(workspace):
    workspace.makeini("[pytest]\naddopts = --npu-models models")
    workspace.runpytest_subprocess().assert_outcomes(skipped=3)


def test_the_manual_s_settings_run_with_the_user_s_fixtures(workspace, pytestconfig):
    root = pytestconfig.rootpath
    (settings,) = re.findall(
        r"```toml\n(.*?)```", (root / "docs/no-code.md").read_text(), re.DOTALL
    )
    workspace.makepyprojecttoml(settings.replace("max_ms = 500", "max_ms = 50000"))
    shutil.copy(root / "fixtures/models/yolo_like_int8.tflite", workspace.mkdir("build"))
    shutil.copy(root / "fixtures/models/yolo_like_int8.tflite", "models")
    samples = np.load(root / "fixtures/models/digits_samples.npz")["x"][::8]
    np.save(workspace.mkdir("samples") / "digits.npy", samples)
    workspace.makeconftest("""
        import pytest
        @pytest.fixture(autouse=True)
        def prepare(): print("prepared")
    """)
    options = ("--npu-models=build", "--npu-report=run.json", "-s")
    result = workspace.runpytest_subprocess("--board=sim-imx95", *GLOB, *options)
    result.assert_outcomes(passed=8)
    assert result.stdout.str().count("prepared") == 8
    tests = {test.id: test for test in RunRecord.load(workspace.path / "run.json").tests}
    assert tests["models/digits.tflite::parity"].models[0].parity.samples == len(samples)


def test_models_of_the_ini_that_a_path_leaves_out_are_told(crowded):
    crowded.makeini("[pytest]\nnpu_models = models\nnpu_board = sim-imx95")
    told = "npu: 1 model of npu_models did not run, being outside the paths given"
    narrowed = crowded.runpytest_subprocess("test_own.py").outlines
    assert told in narrowed
    whole = crowded.runpytest_subprocess(".", "-k", "delegation").stdout.str()
    assert told not in whole
    assert "npu: 1 model, with no [tool.pytest-npu] settings" in whole


@pytest.mark.parametrize(
    ("file", "text", "told"),
    [
        ("models/pyproject.toml", "[tool.pytest-npu]\nmin_ratio = 1.0", "Run from its folder"),
        ("pyproject.toml", "[pytest-npu]\nmin_ratio = 1.0", "not [pytest-npu]"),
        ("pyproject.toml", "[tool.pytest.npu]\nmin_ratio = 1.0", "not [tool.pytest.npu]"),
        ("pyproject.toml", "[tool.pytest.ini_options]\nmin_ratio = 1.0", "does nothing here"),
        ("pytest.ini", "[pytest]\nnpu_max_ms = 1", "does nothing here"),
        ("pytest.ini", "[pytest]\n[tool.pytest-npu]\nmin_ratio = 1.0", "is not read"),
    ],
)
def test_a_threshold_in_the_wrong_place_is_an_error(workspace, file, text, told):
    (workspace.path / file).write_text(text)
    result = workspace.runpytest_subprocess("--board=sim-imx95", *GLOB)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert told in result.stderr.str()


def test_a_subprojects_settings_give_way_only_to_a_pattern(workspace):
    (workspace.path / "models/pyproject.toml").write_text("[tool.pytest-npu]\nmin_ratio = 1.0")
    root = "[tool.pytest-npu]\nchecks = 'delegation'\n"
    workspace.makepyprojecttoml(root)
    assert "Run from its folder" in workspace.runpytest_subprocess("--co", *GLOB).stderr.str()
    workspace.makepyprojecttoml(f"{root}[tool.pytest-npu.models.'models/*']")
    result = workspace.runpytest_subprocess("--board=sim-imx95", *GLOB)
    result.assert_outcomes(passed=1)
    assert f"npu: 1 model, with settings from {workspace.path}/pyproject.toml" in result.outlines


def test_a_subproject_without_settings_has_those_above_it(workspace, monkeypatch):
    workspace.makepyprojecttoml("[tool.pytest-npu]\nchecks = 'delegation'\nmin_ratio = 1.0")
    (workspace.path / "models/pyproject.toml").write_text("[tool.pytest.ini_options]")
    monkeypatch.chdir("models")
    workspace.runpytest_subprocess("--board=sim-imx95", "--npu-models=.").assert_outcomes(failed=1)
