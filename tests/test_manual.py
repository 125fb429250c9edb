"""The manual's examples run, its links lead somewhere, and its reference is complete."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

import pytest_npu
from fixtures.app import SCRIPT
from fixtures.sim import DIGITS
from pytest_npu.board.catalog import load_profile
from pytest_npu.board.profile import Profile
from pytest_npu.cli import main
from pytest_npu.plugin.options import _OPTIONS, flag

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def test_the_first_examples_pass_and_the_readmes_failure_is_real(project):
    shutil.copy(DIGITS, project.path / "model.tflite")
    examples = [*blocks("README.md", "python"), *blocks("docs/first-test.md", "python")]
    for number, example in enumerate(examples):
        project.write(f"test_{number}.py", example)
    result = project.run("--board", "sim-imx95")
    assert (result.ret, [row["outcome"] for row in result.rows]) == (0, ["passed"] * 6)
    project.run("--board=sim-imx95", "--board=sim-imx93", "-k", "locked").assert_outcomes(
        passed=1, xfailed=1
    )
    failed = project.run("--board", "sim-imx95-bsp6.12", "test_0.py")
    assert blocks("README.md", "text")[0] in failed.text


def stable(line):
    """A line of output without its padding, and without the figures that depend on the host."""
    return " ".join(re.sub(r"<?[\d.]+( ?m?s\b|x\b|% of limit)|={3,}", "", line).split())


@pytest.mark.parametrize("page", ["no-code.md", "baselines.md", "reports.md", "ci.md"])
def test_a_how_to_page_shows_what_its_commands_print(workspace, capsys, page):
    check_commands(workspace, capsys, page)


def test_the_page_on_applications_is_true(workspace, capsys, built):
    built()
    shutil.copy(SCRIPT, workspace.path)
    check_commands(workspace, capsys, "applications.md")
    script, *_, service = blocks("docs/applications.md", "python")
    workspace.makepyfile(test_it=f"{script}\n{service}")
    workspace.runpytest_subprocess("--board=sim-imx95", "--npu-strict").assert_outcomes(passed=2)


def check_commands(workspace, capsys, page):
    text = (ROOT / "docs" / page).read_text()
    pattern = r'^```toml title="(.*?)"\n(.*?)^```|^\$ (.*?)\n(.*?)(?=^\$ |^```)'
    steps = re.findall(pattern, text, re.M | re.S)
    assert steps
    for file, content, command, shown in steps:
        if file:
            Path(file).write_text(content)
            continue
        program, *arguments = shlex.split(command)
        capsys.readouterr()
        if program == "pytest":
            workspace.runpytest_subprocess(*arguments)
        else:
            main(arguments)
        printed = list(map(stable, capsys.readouterr().out.splitlines()))
        for line in shown.splitlines():
            assert line == "..." or stable(line) in printed


def test_the_example_profile_loads(tmp_path):
    (tmp_path / "camera.yaml").write_text(blocks("docs/connecting.md", "yaml")[0])
    assert load_profile(tmp_path / "camera.yaml").stack == "vx"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
        slugs = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
        assert not anchor or anchor in slugs, f"{file}#{anchor}"
    assert page.name == "README.md" or f"(docs/{page.name})" in PAGES[0].read_text()


def test_the_reference_names_everything_public():
    text = (ROOT / "docs/reference.md").read_text()
    classes = (pytest_npu.NpuApp, pytest_npu.NpuBoard, pytest_npu.NpuSession, pytest_npu.Remoteproc)
    members = [name for kind in classes for name in vars(kind) if not name.startswith("_")]
    names = [*map(flag, _OPTIONS), *Profile.model_fields, *pytest_npu.__all__, *members]
    assert [name for name in names if f"`{name}" not in text] == []
