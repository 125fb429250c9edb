import subprocess

import pytest

from fixtures.app import compiler
from fixtures.app.tapped import Tapped


@pytest.fixture(scope="session")
def tap(built, tmp_path_factory):
    return Tapped(*built(), tmp_path_factory.mktemp("records"))


@pytest.fixture
def gcc(tap, tmp_path):
    """Compile C text into a file of this name."""

    def build(name, source, *flags):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        shared = ("-shared", "-fPIC") if ".so" in name else ()
        command = [compiler(), *shared, "-o", path, "-xc", "-", "-xnone", *flags]
        subprocess.run(command, input=source, text=True, check=True)
        return path

    return build
