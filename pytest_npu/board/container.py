"""A link that runs its commands, and so the agent, in a container on the board."""

from __future__ import annotations

import contextlib
import re
import secrets
import shlex
import subprocess
from pathlib import Path

from pytest_npu.board.link import CommandResult, Link
from pytest_npu.board.profile import Profile
from pytest_npu.errors import BoardError, UsageError
from pytest_npu.findings import Finding, describe


class ContainerLink(Link):
    """Each command gets a container that ends with its input, so a killed host leaves none.

    ``/tmp`` is the host OS's, which keeps the model cache from one container to the next.
    """

    def __init__(self, host: Link, profile: Profile, image: str) -> None:
        if not re.fullmatch(r"\w[\w./:@+-]*", image):
            raise UsageError(f"{image!r} is not the name of a container image")
        self._host = host
        self._image = image
        self._engine = shlex.split(profile.container_engine)
        self._options = [
            *("-v", "/dev:/dev", "-v", "/tmp:/tmp"),
            *_device_options(host, profile.device),
            *profile.container_args,
        ]
        self._names: list[str] = []
        self._root = False
        # The first start may have to pull the image.
        result = self.run("true", timeout=profile.timeouts.flash)
        if not result.ok and "permission denied" in result.stderr.lower():
            self._root = True
            result = self.run("true", timeout=profile.timeouts.flash)
        if not result.ok:
            finding = Finding(
                "runtime-missing",
                "error",
                f"the board has no {profile.container_engine}"
                if result.returncode == 127
                else "the container that holds the runtime does not start",
                "Check the image's name, and that this user may run the container engine.",
                "\n".join(result.stderr.strip().splitlines()[-5:]),
            )
            headline = f"Cannot start a container from {image}."
            raise BoardError(describe(headline, (), [finding]), [finding])

    def _in_container(self, command: str) -> str:
        self._names.append(f"pytest-npu-{secrets.token_hex(6)}")
        start = [*self._engine, "run", "--rm", "-i", "--name", self._names[-1], *self._options]
        return shlex.join([*start, "--entrypoint", "sh", self._image, "-c", command])

    def spawn(self, command: str, *, root: bool = False) -> subprocess.Popen[bytes]:
        return self._host.spawn(f"exec {self._in_container(command)}", root=self._root)

    def run(self, command: str, *, timeout: float = 30, root: bool = False) -> CommandResult:
        result = self._host.run(self._in_container(command), timeout=timeout, root=self._root)
        self._names.pop()
        return result

    def put(self, local: Path, remote: str, *, timeout: float = 600) -> None:
        self._host.put(local, remote, timeout=timeout)

    def get(self, remote: str, local: Path, *, timeout: float = 600) -> None:
        self._host.get(remote, local, timeout=timeout)

    def close(self) -> None:
        """Remove the containers that may still run. The link to the host OS stays open."""
        names, self._names = self._names, []
        with contextlib.suppress(BoardError):
            if names:
                command = shlex.join([*self._engine, "rm", "-f", *names])
                self._host.run(command, root=self._root, timeout=20)


def _device_options(host: Link, device: str | None) -> list[str]:
    """Some drivers get a new major number at each boot, so it is read from the node."""
    listed = host.run(f"ls -lnL {shlex.quote(device)}").stdout if device else ""
    numbers = re.match(r"c\S+\s+\d+\s+\d+\s+(\d+)\s+(\d+),\s*(\d+)", listed)
    if not numbers:
        return []
    group, major, minor = numbers.groups()
    return ["--device-cgroup-rule", f"c {major}:{minor} rmw", "--group-add", group]
