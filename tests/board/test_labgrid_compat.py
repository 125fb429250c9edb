"""What `labgrid_compat` assumes of labgrid's private names, checked on the installed labgrid."""

import asyncio
import getpass
import logging
import os
import sys
from pathlib import Path

import pytest
from labgrid import Environment, Target
from labgrid.driver import ExecutionError, SerialDriver, SSHDriver
from labgrid.remote.client import ClientSession, UserError
from labgrid.remote.common import Place
from labgrid.resource import NetworkService, RawSerialPort
from pexpect import TIMEOUT

from fixtures.sshd import free_port
from pytest_npu.board import labgrid_compat as compat
from pytest_npu.board.lab.coordinator import Coordinator
from pytest_npu.errors import LabError


def ssh_driver(kind, port, env=None):
    target = Target("board", env=env)
    NetworkService(target, None, address="127.0.0.1", username=getpass.getuser(), port=port)
    return kind(target, None)


@pytest.fixture
def serial():
    """An active serial driver, and the far end of its port."""
    far, near = os.openpty()
    target = Target("board")
    RawSerialPort(target, None, port=os.ttyname(near))
    driver = SerialDriver(target, None)
    target.activate(driver)
    with open(far, "r+b", buffering=0) as device:
        yield driver, device
        target.cleanup()
    os.close(near)


class Once(compat.CustomLoginDriver):
    logins = 0

    def log_in(self):
        self.logins += 1
        return self.try_login(20)


def test_activation_calls_our_login(sshd):
    driver = ssh_driver(Once, sshd.port)
    driver.target.activate(driver)
    try:
        assert (driver.logins, driver.run_check("echo hello")) == (1, ["hello"])
    finally:
        driver.target.cleanup()


def test_a_failed_login_quotes_ssh_and_leaves_nothing(sshd):
    driver = ssh_driver(Once, free_port())
    with pytest.raises(ExecutionError) as caught:
        driver.target.activate(driver)
    assert b"refused" in b" ".join(caught.value.stdout)
    assert (driver.process.stdout.closed, Path(driver.tmpdir).exists()) == (True, False)


def test_the_ssh_program_is_the_environments(tmp_path):
    (tmp_path / "my-ssh").touch()
    (tmp_path / "env.yaml").write_text("tools: {ssh: my-ssh}")
    env = Environment(str(tmp_path / "env.yaml"))
    assert compat.ssh_program(ssh_driver(SSHDriver, 22, env)) == str(tmp_path / "my-ssh")


def test_a_console_reads_from_our_function_and_we_from_its_port(serial):
    driver, device = serial
    original = compat.replace_console_read(driver, lambda size, timeout, max_size: b"ours")
    device.write(b"port")
    assert (driver.read(), driver.expect("ours")[0]) == (b"ours", 0)
    assert original(size=4, timeout=5) == b"port"


def test_a_write_reaches_the_port(serial):
    driver, device = serial
    compat.write_to_console(driver, b"x")
    assert device.read(1) == b"x"


def test_a_cleared_buffer_matches_no_old_prompt(serial):
    driver, _ = serial
    pending = [b"one two three"]
    compat.replace_console_read(driver, lambda **_: pending.pop() if pending else b"")
    assert driver.expect("one")[0] == driver.expect("two")[0] == 0
    compat.clear_console_buffer(driver)
    assert driver.expect(["three", TIMEOUT], timeout=0.05)[0] == 1


@pytest.mark.parametrize(
    "written", [{"RemotePlace": {"name": "a"}}, [{"RemotePlace": {"name": "a"}}]]
)
def test_resources_become_a_list(written):
    assert compat.resource_list(written) == [{"cls": "RemotePlace", "name": "a"}]


def test_an_environments_imports_run_once(tmp_path, capsys):
    (tmp_path / "counted_driver.py").write_text("print('imported')")
    (tmp_path / "env.yaml").write_text("imports: [counted_driver.py]\ntargets: {main: {}}")
    try:
        envs = [compat.ImportOnceEnvironment(str(tmp_path / "env.yaml")) for _ in range(2)]
    finally:
        del sys.modules["counted_driver"]
    assert capsys.readouterr().out == "imported\n"
    assert vars(envs[0]).keys() == vars(envs[1]).keys()


def test_a_session_may_use_a_place_of_another_name():
    class Ours(compat.AnyHolderMixin, ClientSession):
        pass

    async def resources(kind):
        session = kind(f"127.0.0.1:{free_port()}", asyncio.get_running_loop())
        await session.close()
        return session.get_target_resources(Place("a", acquired="elsewhere/colleague"))

    assert asyncio.run(resources(Ours)) == {}
    with pytest.raises(UserError, match="not acquired by your user"):
        asyncio.run(resources(ClientSession))


def test_a_lost_coordinator_is_one_error_and_leaves_the_root_logger_alone(caplog):
    filters = list(logging.root.filters)
    with pytest.raises(LabError, match="cannot be reached"):
        Coordinator(f"127.0.0.1:{free_port()}").places()
    assert [record for record in caplog.records if record.levelno >= logging.WARNING] == []
    assert logging.root.filters == filters
