import re

import pytest

from benchmarks import __main__ as command
from benchmarks.boards import Unavailable
from benchmarks.measure import flatness, in_turns, scaling
from fixtures.sshd import SSHD


@pytest.mark.skipif(not SSHD, reason="needs an OpenSSH server")
def test_a_row_is_measured_over_ssh(capsys):
    assert command.main(["cached", "loopback"]) == 0
    assert re.search(r"\| `cached` \| loopback \|.*\| yes \|\n$", capsys.readouterr().out)


def unavailable(folder):
    raise Unavailable("no QEMU")


@pytest.mark.parametrize(
    "row",
    [lambda _: [scaling("work", 11.1, 1)], lambda _: [flatness("work", 120, 100)], unavailable],
)
def test_a_missed_or_unmeasured_target_fails_the_run(monkeypatch, capsys, row):
    monkeypatch.setitem(command.ROWS, "no-board", {"host": row})
    assert command.main(["no-board"]) == 1
    assert "**no**" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "told"), [(["pip"], "Did you mean 'pipe'"), (["pool", "emulated"], "none of those")]
)
def test_a_wrong_choice_of_rows_is_explained(capsys, words, told):
    with pytest.raises(SystemExit):
        command.main(words)
    assert told in capsys.readouterr().err


def test_measures_take_turns_to_go_first():
    order = []
    times = in_turns(2, lambda: order.append("a") or 1, lambda: order.append("b") or 2)
    assert (order, times) == (["a", "b", "b", "a"], (1, 2))


def test_a_change_of_speed_within_one_round_does_not_move_the_ratio():
    work, baseline = iter([10, 10, 15, 15, 15]), iter([5, 5, 5, 7.5, 7.5])
    ours, theirs = in_turns(5, work.__next__, baseline.__next__)
    assert ours / theirs == 2


def test_the_manual_has_every_row(request):
    manual = (request.config.rootpath / "docs" / "performance.md").read_text()
    assert [name for name in command.ROWS if f"| `{name}` |" not in manual] == []
