import contextlib
import os
import secrets
import shutil
import subprocess
from dataclasses import replace

import pytest

from fixtures.processes import eventually, holding
from fixtures.sshd import ALIAS, free_port, running_sshd
from pytest_npu.board import shell_framing
from pytest_npu.board.catalog import load_profile
from pytest_npu.board.control import Request
from pytest_npu.board.kernel_log import Snapshot
from pytest_npu.board.link import CommandResult
from pytest_npu.board.shell import LocalLink
from pytest_npu.board.ssh import open_host
from pytest_npu.errors import BoardError, BoardTimeout, LabError, LinkLost, UsageError

GENERIC = Request(load_profile("generic"))


def linked(host):
    return contextlib.closing(open_host(replace(GENERIC, host=host))[1])


@pytest.fixture(params=["local", "ssh", "busybox"])
def link(request, tmp_path, lacking):
    if request.param == "busybox":
        busybox = shutil.which("busybox") or lacking("busybox")
        (tmp_path / "bin").mkdir()
        subprocess.run([busybox, "--install", "-s", tmp_path / "bin"], check=True)
        opened = contextlib.closing(LocalLink({"PATH": str(tmp_path / "bin")}))
    else:
        opened = linked(
            "local" if request.param == "local" else request.getfixturevalue("sshd").host
        )
    with opened as link:
        yield link


def test_commands_give_their_status_and_both_streams(link):
    assert link.run("printf a; echo b >&2; exit 3") == CommandResult(3, "a", "b\n")
    assert link.run("echo 'unclosed").returncode == 2
    assert link.run("cat; cd /; printf '\\377é'").stdout == "\ufffdé"


def test_files_of_any_name_arrive_whole(link, tmp_path):
    source = tmp_path / '-it\'s $(a) "file"'
    source.write_bytes(os.urandom(700_000))
    source.chmod(0o755)
    (tmp_path / "on board").mkdir()
    link.put(source, str(tmp_path / "on board"))
    link.get(str(tmp_path / "on board" / source.name), tmp_path / "back")
    assert (tmp_path / "back").read_bytes() == source.read_bytes()
    assert os.access(tmp_path / "on board" / source.name, os.X_OK)


def test_a_failed_copy_says_why_and_loses_nothing(link, tmp_path):
    kept = tmp_path / "kept"
    kept.write_text("old")
    with pytest.raises(BoardError, match="No such file"):
        link.get(str(tmp_path / "absent"), kept)
    with pytest.raises(BoardError, match="cannot copy"):
        link.put(kept, str(tmp_path / "absent/file"))
    with pytest.raises(UsageError, match="Not a directory"):
        link.get(str(kept), kept / "file")
    with pytest.raises(UsageError, match="NUL"):
        link.put(kept, "a\0b")
    assert kept.read_text() == "old"


def test_a_command_that_overruns_is_killed_and_the_next_one_runs(link):
    mark = f"999.{secrets.randbelow(10**9)}"
    with pytest.raises(BoardTimeout, match="sleep"):
        link.run(f"sleep {mark}", timeout=0.5)
    assert eventually(lambda: not holding(mark))
    assert link.run("echo next").stdout == "next\n"


def test_a_background_job_stays_out_of_later_output_and_ends_with_the_link(link):
    mark = secrets.token_hex(8)
    link.run(f"while echo {mark}; do sleep 0.01; done &")
    assert link.run("sleep 0.1; echo clean").stdout == "clean\n"
    assert holding(mark)
    link.close()
    assert eventually(lambda: not holding(mark))
    with pytest.raises(LinkLost):
        link.run("true")


def test_a_shell_that_ends_spares_a_server_in_its_process_group(tmp_path):
    class Dropbear(LocalLink):
        def _argv(self, command):
            return ["sh", "-c", f'sh -c "$0" 2>&1; touch {tmp_path}/spared', command]

    mark = f"999.{secrets.randbelow(10**9)}"
    with contextlib.closing(Dropbear()) as link, pytest.raises(BoardTimeout):
        link.run(f"sleep {mark}", timeout=0.5)
    assert eventually(lambda: not holding(mark))
    assert eventually((tmp_path / "spared").exists, 5)


def test_a_board_without_setsid_has_its_commands_killed_too(tmp_path):
    for name in ("sh", "cat", "sleep"):
        (tmp_path / name).symlink_to(shutil.which(name))
    mark = f"999.{secrets.randbelow(10**9)}"
    with contextlib.closing(LocalLink({"PATH": str(tmp_path)})) as link:
        assert link.run(f"sleep {mark} & command -v setsid").stdout == ""
    assert eventually(lambda: not holding(mark))


def test_a_flood_is_refused(link, monkeypatch):
    monkeypatch.setattr(shell_framing, "MAX_OUTPUT", 1 << 20)
    with pytest.raises(BoardError, match="limit of 1 MiB"):
        link.run("yes")


def test_the_ssh_config_names_host_port_and_user(sshd):
    with linked(ALIAS) as link:
        assert link.run("echo $SSH_CONNECTION").stdout.split()[-1] == str(sshd.port)


def test_the_ssh_agent_is_used_and_a_refusal_says_what_to_do(sshd, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", os.environ["PATH"].partition(os.pathsep)[2])
    monkeypatch.setenv("SSH_AUTH_SOCK", str(tmp_path / "agent"))
    with pytest.raises(LabError, match=r"Permission denied.*PYTEST_NPU_PASSWORD"):
        linked(sshd.host)
    with subprocess.Popen(["ssh-agent", "-D", "-a", tmp_path / "agent"]) as agent:
        try:
            assert eventually((tmp_path / "agent").exists)
            subprocess.run(["ssh-add", sshd.key], check=True)
            with linked(sshd.host) as link:
                assert link.run("true").ok
        finally:
            agent.terminate()


def test_a_chatty_login_stays_out_of_the_output_and_strict_host_keys_hold(
    sshd, tmp_path, monkeypatch
):
    (tmp_path / "banner").write_text("Authorised users only\n")
    chatty = 'ForceCommand echo Welcome; echo mail >&2; eval "$SSH_ORIGINAL_COMMAND"'
    with running_sshd(tmp_path, [f"Banner {tmp_path}/banner", chatty]) as server:
        monkeypatch.setenv("PATH", server.env["PATH"])
        with linked(server.host) as link:
            assert link.run("echo a") == CommandResult(0, "a\n", "")
            link.get(str(tmp_path / "banner"), tmp_path / "copy")
        assert (tmp_path / "copy").read_text() == "Authorised users only\n"
        with server.config.open("a") as config:
            config.write(f" StrictHostKeyChecking yes\n UserKnownHostsFile {tmp_path}/none\n")
        with pytest.raises(LabError, match="Host key verification failed"):
            linked(server.host)


def test_nobody_listening_is_a_lab_error(sshd):
    profile = GENERIC.profile
    quick = profile.model_copy(
        update={"timeouts": profile.timeouts.model_copy(update={"connect": 1})}
    )
    with pytest.raises(LabError, match="refused"):
        open_host(Request(quick, f"root@127.0.0.1:{free_port()}"))


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("a b", "a b", ("", True)),
        ("a b", "a b c", ("c", True)),
        ("a b c", "c d e", ("d e", True)),
        ("a bb c", "b c d", ("d", True)),
        ("x x", "x x x", ("x", True)),
        ("a b", "y z", ("y z", False)),
        ("", "a", ("a", True)),
    ],
)
def test_new_kernel_lines_are_found_when_the_log_wraps(old, new, expected):
    lines, whole = Snapshot("1", tuple(new.split())).since(Snapshot("1", tuple(old.split())))
    assert (" ".join(lines), whole) == expected


def test_after_a_reboot_every_line_is_new_and_an_unreadable_log_proves_nothing():
    assert Snapshot("2", ("a",)).since(Snapshot("1", ("a",))) == (("a",), True)
    assert Snapshot("1", None).since(Snapshot("1", None)) == ((), False)
