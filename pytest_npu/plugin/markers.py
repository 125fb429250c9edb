"""The markers, and the checks of their arguments, which run at collection."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Callable, Iterator, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any

import pytest

from pytest_npu.errors import UsageError
from pytest_npu.plugin.fixtures import KIND
from pytest_npu.text import suggest

if TYPE_CHECKING:
    from pytest_npu.board.profile import Profile

    requires_delegation: pytest.MarkDecorator
    requires_parity: pytest.MarkDecorator
    requires_latency: pytest.MarkDecorator
    only_on: pytest.MarkDecorator
    xfail_on: pytest.MarkDecorator
    npu_fault: pytest.MarkDecorator

#: What ``only_on`` may name. A run adds the profiles that it was given by path.
BOARD_NAMES = pytest.StashKey[set[str]]()
#: Set on a test that ``only_on`` skips.
FOR_OTHER_BOARDS = pytest.StashKey[bool]()
_LISTED = pytest.StashKey[bool]()
#: Our own lines among the declared markers.
_LINES = pytest.StashKey[list[str]]()
_BY_BOARD = ("only_on", "xfail_on")


def _need(holds: bool, name: str, wanted: str, value: object) -> None:
    if not holds:
        raise UsageError(f"{name} must be {wanted}, not {value!r}")


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def _are_names(values: object) -> bool:
    return isinstance(values, list | tuple | set | frozenset) and all(
        isinstance(value, str) and value for value in values
    )


def _requires_delegation(
    min_ratio: Any = None, by: Any = "ops", max_partitions: Any = None, on_npu: Any = ()
) -> None:
    """The NPU must take this much of each model, and run it."""
    share = min_ratio is None or (_is_number(min_ratio) and 0 <= min_ratio <= 1)
    _need(share, "min_ratio", "a share from 0 to 1, such as 0.9", min_ratio)
    _need(by in ("ops", "macs"), "by", "'ops' or 'macs'", by)
    whole = max_partitions is None or (type(max_partitions) is int and max_partitions >= 0)
    _need(whole, "max_partitions", "a whole number", max_partitions)
    names = _are_names([on_npu] if isinstance(on_npu, str) else on_npu)
    _need(names, "on_npu", "a list of operator types or tensor names", on_npu)


def _requires_parity(inputs: Any = None, **options: Any) -> None:
    """Every inference must match the CPU."""
    from pytest_npu.checks.parity_options import check_options

    reusable = not isinstance(inputs, Iterator | Real)
    _need(reusable, "inputs", "arrays, a file or a folder, which every test can read", inputs)
    check_options(**options)


def _requires_latency(max_ms: Any = None, min_speedup: Any = None) -> None:
    """The median inference must be this fast."""
    if max_ms is None and min_speedup is None:
        raise UsageError("give max_ms, min_speedup or both")
    for name, value in (("max_ms", max_ms), ("min_speedup", min_speedup)):
        _need(value is None or (_is_number(value) and value > 0), name, "above 0", value)


def _only_on(*names: Any, reason: Any = "") -> None:
    """Run only on these SoCs, NPU stacks or profiles."""
    _need(bool(names) and _are_names(names), "the arguments", "one or more names", names)
    _need(isinstance(reason, str), "reason", "text", reason)


def _xfail_on(*names: Any, reason: Any = "") -> None:
    """The test must fail on these SoCs, NPU stacks or profiles."""
    _only_on(*names, reason=reason)


def _npu_fault(*names: Any) -> None:
    """Give a simulated board these faults for one test."""
    _only_on(*names)


_CHECKS: dict[str, Callable[..., None]] = {
    "requires_delegation": _requires_delegation,
    "requires_parity": _requires_parity,
    "requires_latency": _requires_latency,
    "only_on": _only_on,
    "xfail_on": _xfail_on,
    "npu_fault": _npu_fault,
}


def __getattr__(name: str) -> pytest.MarkDecorator:
    # Pytest warns of a marker that is made before it is declared.
    if name not in _CHECKS:
        raise AttributeError(name)
    decorator: pytest.MarkDecorator = getattr(pytest.mark, name)
    return decorator


def declare(config: pytest.Config) -> None:
    for name, function in _CHECKS.items():
        signature = str(inspect.signature(function)).replace(": 'Any'", "").replace(" = ", "=")
        call = f"{name}{signature.partition(' ->')[0]}"
        config.addinivalue_line("markers", line := f"{call}: {function.__doc__}")
        config.stash.setdefault(_LINES, []).append(line)


def _declared_by_others(config: pytest.Config) -> set[str]:
    lines = set(config.getini("markers")).difference(config.stash[_LINES])
    return {re.split(r"[:(]", line)[0].strip() for line in lines}


def ours(item: pytest.Item) -> list[pytest.Mark]:
    """A test's markers, less those that are the project's own under a name of ours.

    Such a name never makes a test need a board. On a test that needs one anyway it is ours, so
    that no gate is lost, unless it is an ``only_on`` or ``xfail_on`` that names no known board.
    """
    marks = [mark for mark in item.iter_markers() if mark.name in _CHECKS]
    shared = _declared_by_others(item.config) if marks else ()
    if KIND not in getattr(item, "fixturenames", ()) and all(m.name in shared for m in marks):
        return []
    return [
        mark
        for mark in marks
        if not (mark.name in shared and mark.name in _BY_BOARD)
        or any(isinstance(arg, str) and _is_board_name(item.config, arg) for arg in mark.args)
    ]


def needs_board(item: pytest.Item) -> bool:
    return KIND in getattr(item, "fixturenames", ()) or bool(ours(item))


def refuse_late(item: pytest.Item, in_effect: Sequence[pytest.Mark]) -> None:
    """A marker that a fixture or the test itself adds would be no gate."""
    __tracebackhide__ = True
    for mark in ours(item):
        if not any(mark is other for other in in_effect):
            raise UsageError(
                f"{mark.name} was added after the test had started, too late to take effect. "
                "Use a decorator, pytest.param(marks=...) or pytest_collection_modifyitems."
            )


def check(item: pytest.Item) -> None:
    """Raise ``UsageError`` for the first marker of ours whose arguments are wrong."""
    for mark in item.iter_markers():
        if mark.name not in _CHECKS and mark.name.lower().startswith("require"):
            _refuse_misspelling(item.config, mark.name)
    marks = ours(item)
    for mark in marks:
        try:
            _arguments(mark)
            _CHECKS[mark.name](*mark.args, **mark.kwargs)
            if mark.name in _BY_BOARD:
                _check_board_names(item.config, mark.args)
        except UsageError as error:
            raise UsageError(f"{mark.name}: {error}") from None
    if marks:
        _refuse_rival_parity(item)


def _refuse_rival_parity(item: pytest.Item) -> None:
    """A test's parity markers make one comparison, so of two values one would be dropped."""
    for level, marks in _by_level(item, "requires_parity").items():
        names = [name for mark in marks for name in _arguments(mark)]
        twice = next((name for name in names if names.count(name) > 1), None)
        # A class also carries its bases' markers, which its own override.
        if twice and not isinstance(level, pytest.Class):
            raise UsageError(f"requires_parity: two markers set {twice}; parametrize the test")


def _refuse_misspelling(config: pytest.Config, name: str) -> None:
    """Pytest only warns of an unknown marker, and a misspelt gate would be no gate."""
    import difflib

    close = difflib.get_close_matches(name.lower(), _CHECKS, n=1, cutoff=0.88)
    if close and name not in _declared_by_others(config):
        raise UsageError(f"{name}: unknown marker. Did you mean {close[0]!r}?")


def _arguments(mark: pytest.Mark) -> dict[str, Any]:
    """By name, and only those that were given."""
    signature = inspect.signature(_CHECKS[mark.name])
    try:
        given = dict(signature.bind(*mark.args, **mark.kwargs).arguments)
    except TypeError as error:
        unknown = next((name for name in mark.kwargs if name not in signature.parameters), "")
        raise UsageError(f"{error}.{suggest(unknown, signature.parameters)}") from None
    given |= given.pop("options", {})
    if isinstance(given.get("on_npu"), str):
        given["on_npu"] = (given["on_npu"],)
    return given


def names_of(profile: Profile) -> set[str]:
    return {profile.name, profile.stack, *filter(None, [profile.soc])}


def _is_board_name(config: pytest.Config, wanted: str) -> bool:
    known = config.stash.setdefault(BOARD_NAMES, set())
    if wanted not in known and _LISTED not in config.stash:
        from pytest_npu.board.catalog import known_profiles, load_profile
        from pytest_npu.stacks.registry import stack_names

        config.stash[_LISTED] = True
        known.update(stack_names())
        for name in known_profiles(config.rootpath):
            try:
                known.update(names_of(load_profile(name, config.rootpath)))
            except UsageError:  # That is for a run that uses this profile to report.
                known.add(name)
    return wanted in known


def _check_board_names(config: pytest.Config, names: Sequence[str]) -> None:
    for name in names:
        if not _is_board_name(config, name):
            known = config.stash[BOARD_NAMES]
            raise UsageError(
                f"{name!r} is no known SoC, NPU stack or profile.{suggest(name, known)} "
                f"Known: {', '.join(sorted(known))}."
            )


def _by_level(item: pytest.Item, name: str) -> dict[object, list[pytest.Mark]]:
    """The markers ``name``, closest first: a parameter's, its function's, class's and module's."""
    of_parameters = [id(mark) for mark in getattr(getattr(item, "callspec", None), "marks", ())]
    level2marks: dict[object, list[pytest.Mark]] = {"parameter": []}
    for node, mark in item.iter_markers_with_node(name):
        level2marks.setdefault("parameter" if id(mark) in of_parameters else node, []).append(mark)
    return level2marks


def requirements(item: pytest.Item, name: str) -> tuple[dict[str, Any], ...]:
    """The arguments of each marker ``name``, less those that a closer marker sets."""
    found: list[dict[str, Any]] = []
    for marks in _by_level(item, name).values():
        taken = {key for arguments in found for key in arguments} - {"by"}
        found += [
            {key: value for key, value in _arguments(mark).items() if key not in taken}
            for mark in marks
        ]
    # What is left of a farther marker may ask for nothing, and must not undo min_ratio=0.
    least = next(({"min_ratio": 0} for one in found if one.get("min_ratio") == 0), {})
    return tuple({**least, **arguments} for arguments in found)
