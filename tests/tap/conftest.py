import platform
import subprocess

import pytest

from fixtures.app import build_programs, compiler
from fixtures.app.tapped import Tapped
from fixtures.lab.host import Unavailable
from fixtures.podman import podman  # noqa: F401
from pytest_npu.tap import build_tap


@pytest.fixture(scope="session")
def built(lacking):
    """The test programs and the tap, for a processor or this machine's."""

    def build(machine=None):
        try:
            return build_programs(machine), build_tap(machine or platform.machine())
        except Unavailable as error:
            lacking(error)

    return build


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
