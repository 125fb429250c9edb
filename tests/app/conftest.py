import pytest

from fixtures.app import compiler
from fixtures.lab.host import Unavailable


@pytest.fixture(autouse=True)
def _compiler(lacking):
    try:
        compiler()
    except Unavailable as error:
        lacking(error)
