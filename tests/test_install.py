"""The package as users get it: a wheel, or a git URL, in an environment outside the checkout."""

import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from fixtures.project import EXAMPLE, HEAD

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_example_passes_on_an_installed_package(source, tmp_path, lacking):
    def run(*command):
        return subprocess.run(
            command, cwd=tmp_path, check=True, text=True, stdout=subprocess.PIPE
        ).stdout

    if source == "git":
        if not (ROOT / ".git").exists():
            lacking("a git checkout")
        wanted = f"git+{ROOT.as_uri()}"
    else:
        subprocess.run(
            [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
            cwd=ROOT,
            check=True,
        )
        (wanted,) = tmp_path.glob("*.whl")
    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    # The dependencies are borrowed, to save a download; our own files come from the install.
    (packages,) = (tmp_path / "env/lib").glob("python*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    pip = (sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index")
    run(*pip, "--no-build-isolation", "--ignore-installed", wanted)
    (tmp_path / "test_it.py").write_text(
        f"{HEAD}{EXAMPLE}    import pytest_npu\n"
        f"    assert Path(pytest_npu.__file__).is_relative_to({str(tmp_path)!r})\n"
    )
    assert "1 passed" in run(python, "-m", "pytest", "--board", "sim-imx95")
    assert "verdin-imx95" in run(tmp_path / "env/bin/pytest-npu", "boards")
    for name in ("py.typed", "tap/tap.c", "app/supervise.sh"):
        assert (packages / "pytest_npu" / name).exists()
