import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_npu.conformance.expectations import Expectations, update
from pytest_npu.errors import UsageError

TEXT = """\
version 1
# Reported to the vendor.
evk  CONV_2D-a  npu-wrong   # npu-wrong since the last BSP
evk  CONV_2D-*  cpu
evk  *-uint8-*  crash
my board  ADD-a  cpu
"""


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "expected.txt"
    path.write_text(TEXT)
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_case_by_name_beats_the_last_pattern_that_fits(path, encoding):
    path.write_text(TEXT, encoding, newline="\r\n")
    expected = Expectations.load(path)
    assert expected.find("evk", "CONV_2D-a").outcome == "npu-wrong"
    assert expected.find("evk", "CONV_2D-b").outcome == "cpu"
    assert expected.find("evk", "CONV_2D-uint8-b").line == 5
    assert expected.find("evk", "DEPTHWISE_CONV_2D-b") is None
    assert expected.find("sim-evk", "CONV_2D-a") is None
    assert expected.find("my board", "ADD-a").outcome == "cpu"
    assert [entry.line for entry in expected.unused([("evk", "CONV_2D-b")])] == [3, 5]


def test_an_update_changes_only_what_differs(path):
    outcomes = {"CONV_2D-a": "npu-right", "CONV_2D-b": "cpu", "CONV_2D-c": "crash"}
    outcomes = {("evk", case): outcome for case, outcome in outcomes.items()}
    assert update(path, outcomes) == 2
    assert path.read_text() == TEXT.replace("npu-wrong", "npu-right", 1) + "evk CONV_2D-c crash\n"
    assert update(path, outcomes) == 0


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("evk ADD-a wrong", "Did you mean 'npu-wrong'"),
        ("ADD-a cpu", "expected BOARD CASE OUTCOME"),
        ("<<<<<<< HEAD", "merge conflict"),
        ("version 2", "reads version 1, not 2"),
        ("evk CONV_2D-a cpu", "line 3 already lists CONV_2D-a"),
    ],
)
def test_a_bad_line_is_named_and_never_overwritten(path, line, words):
    path.write_text(TEXT + line)
    with pytest.raises(UsageError, match=f"expected.txt, line 7: .*{words}"):
        update(path, {("evk", "ADD-b"): "cpu"})
    assert path.read_text() == TEXT + line


def test_a_missing_file_is_an_error(tmp_path):
    with pytest.raises(UsageError, match="No such file"):
        Expectations.load(tmp_path / "gone.txt")


def test_an_empty_file_gates_nothing_and_is_refused_until_updated(path):
    path.write_text("\n")
    with pytest.raises(UsageError, match=r"expected\.txt is empty"):
        Expectations.load(path)
    update(path, {("evk", "ADD-a"): "cpu"})
    assert path.read_text().splitlines()[1:] == ["version 1", "evk ADD-a cpu"]


WORDS = st.sampled_from(["evk", "cpu", "crash", "*", "[", "[z-a]", "#", "\n", "\x1b", "version"])


@given(st.lists(WORDS, max_size=8).map(" ".join))
def test_any_text_is_updated_or_refused(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "any-expected.txt"
    path.write_text(text)
    try:
        update(path, {("evk", "cpu"): "npu-wrong"})
    except UsageError as error:
        assert "\x1b" not in str(error)
    else:
        assert Expectations.load(path).find("evk", "cpu").outcome == "npu-wrong"
