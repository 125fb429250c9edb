"""Baselines and records as files: old ones, damaged ones, and ones that people saved again."""

import contextlib
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fixtures.runs import entry, run
from pytest_npu.errors import UsageError
from pytest_npu.report import html, markdown, terminal
from pytest_npu.report.baseline import Baseline
from pytest_npu.report.compare import ChangeLimits
from pytest_npu.report.diff import diff
from pytest_npu.report.record import RunRecord
from pytest_npu.report.stored import BASELINE

LOADERS = {"baseline": lambda path: Baseline.load(path).kinds, "run": RunRecord.load}


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    path = tmp_path_factory.mktemp("stored") / "baseline.json"
    Baseline.load(path, missing_ok=True).update(run(entry()))
    noted = Baseline.load(path).annotate(run(entry()), is_gone=bool)
    return {"baseline": path.read_text(), "run": noted.to_json().decode()}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("stored") / "kept.json"


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: "", "is empty"),
        (lambda text: text[: len(text) // 2], r"damaged: it is not valid JSON \(.*line \d+"),
        (
            lambda text: f"<<<<<<< HEAD\n{text}=======\n{text}>>>>>>> b\n",
            "conflict marks at line 1",
        ),
        (lambda text: text.replace('"version": 2', '"version": 3'), r"newer version \(3\)"),
        (lambda text: text.replace('"version": 2', '"version": "1"'), "its version is '1'"),
        (lambda text: text.replace('"boards"', '"boards": {}, "boards"'), "key 'boards' twice"),
        (lambda text: text.replace('"median_ms": 10.0', '"median_ms": NaN'), "median_ms: .*finite"),
        (lambda text: text.replace('"npu_ops": 4', '"npu_ops": -4'), "npu_ops: .*, not -4"),
        (lambda text: text.replace("limit_used", "limit_use"), "Did you mean 'limit_used'"),
        (lambda text: text.replace('"passed"', '"Passed"'), "'failed', not 'Passed'"),
        (lambda text: "[" * 100_000, "not valid JSON"),
        (lambda text: "[1]", "is not a .* of pytest-npu"),
        (lambda text: "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_damage_is_named_with_the_file(texts, path, kind, damage, cause):
    path.write_text(damage(texts[kind]))
    with pytest.raises(UsageError, match=rf"kept\.json .*{cause}"):
        LOADERS[kind](path)


def test_one_format_is_not_taken_for_the_other(texts, path):
    path.write_text(texts["run"])
    with pytest.raises(UsageError, match="is a run record, not a baseline"):
        Baseline.load(path, missing_ok=True)


def test_a_file_beyond_the_limit_is_refused_unread(path):
    with open(path, "wb") as file:
        file.truncate(BASELINE.max_bytes + 1)
    with pytest.raises(UsageError, match="larger than the limit of 64 MiB"):
        Baseline.load(path)


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(texts, path, kind, encoding):
    path.write_text(texts[kind])
    expected = LOADERS[kind](path)
    path.write_text(texts[kind], encoding=encoding, newline="\r\n")
    assert LOADERS[kind](path) == expected


def test_files_of_version_1_stay_readable():
    """The samples are from a real run. Add new ones for a new version; never change these."""
    samples = Path(__file__).parent / "samples"
    record = RunRecord.load(samples / "run-v1.json")
    noted = Baseline.load(samples / "baseline-v1.json").annotate(record, is_gone=bool)
    assert (noted.baseline.compared, noted.baseline.missing, record.verdict) == (3, (), "failed")
    (now,) = noted.tests[0].models
    assert (now.delegation.npu_ops, now.baseline.npu_ops) == (10, 11)
    assert "FULLY_CONNECTED #10" in html.render(record)
    assert not diff(record, record, ChangeLimits()).regressed


def slots(value):
    """Every (container, key) in a JSON value."""
    keys = value if isinstance(value, dict) else range(len(value)) if type(value) is list else ()
    for key in keys:
        yield value, key
        yield from slots(value[key])


def use(kind, path):
    """Do all that the product does with a file. Only a one-line refusal may stop it."""
    try:
        if kind == "baseline":
            baseline = Baseline.load(path)
            baseline.check(entry())
            record = baseline.annotate(run(entry()), is_gone=bool)
        else:
            record = RunRecord.load(path)
    except UsageError as error:
        assert path.name in str(error)
        return
    with contextlib.suppress(UsageError):
        diff(record, run(entry()), ChangeLimits()).to_text().encode()
        diff(run(entry()), record, ChangeLimits()).to_text().encode()
    "".join(line for line, _ in terminal.summary(record)).encode()
    assert record.verdict in markdown.render(record).encode().decode()
    assert record.verdict in html.render(record).encode().decode()


VALUES = st.one_of(
    st.sampled_from([None, True, 0, -1, 10**400, 1e308, 5e-324, "", "\udc80", [], {}, [[]]]),
    st.floats(),
    st.integers(),
    st.text(max_size=5),
)


@pytest.mark.parametrize("kind", LOADERS)
@settings(max_examples=150)
@given(
    edits=st.lists(st.tuples(st.integers(0, 999), st.booleans(), VALUES), min_size=1, max_size=2)
)
def test_any_value_anywhere_is_used_or_refused(texts, path, kind, edits):
    data = json.loads(texts[kind])
    for position, delete, value in edits:
        found = list(slots(data))
        holder, key = found[position % len(found)]
        holder[key] = value
        if delete:
            del holder[key]
    path.write_text(json.dumps(data))
    use(kind, path)


@pytest.mark.parametrize("kind", LOADERS)
@settings(max_examples=100)
@given(start=st.integers(0, 9999), length=st.integers(0, 9), patch=st.binary(max_size=4))
def test_any_bytes_anywhere_are_used_or_refused(texts, path, kind, start, length, patch):
    data = bytearray(texts[kind].encode())
    start %= len(data)
    data[start : start + length] = patch
    path.write_bytes(data)
    use(kind, path)
