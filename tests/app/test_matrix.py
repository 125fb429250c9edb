"""Unmodified programs over SSH: in a real Podman container, and on the emulated arm64 board."""

import json

import pytest

from benchmarks.boards import Boards, Unavailable
from fixtures.app import NO_DEVICE
from fixtures.app.matrix import check_matrix

MOBILENET = "mobilenet_v1_0.25_128_quant"


def test_in_a_podman_container(built, public_model, podman, sshd, project):
    programs, _ = built()
    profile = {
        "version": 1,
        "delegate": str(programs.delegate),
        "env": NO_DEVICE,
        "container": podman.image,
        "container_engine": podman.engine,
        "container_args": [*podman.arguments, f"--volume={programs.folder}:{programs.folder}:ro"],
    }
    project.write("podman.yaml", json.dumps(profile))
    options = ("--board=podman.yaml", f"--npu-host={sshd.host}")
    check_matrix(project, programs, public_model(MOBILENET), programs.delegate, *options)


@pytest.mark.lab
def test_on_the_emulated_board(built, public_model, lacking, project, tmp_path):
    programs, _ = built("aarch64")
    delegate = "/usr/lib/libemulated_delegate.so"
    profile = {"version": 1, "delegate": delegate, "timeouts": {"connect": 60}}
    project.write("emulated.yaml", json.dumps(profile))
    with Boards(tmp_path) as boards:
        try:
            host = f"--npu-host=root@127.0.0.1:{boards.emulated.port}"
        except Unavailable as error:
            lacking(f"an emulated lab: {error}")
        options = (public_model(MOBILENET), delegate, "--board=emulated.yaml", host)
        check_matrix(project, programs, *options, folders="/tmp/pytest-npu-app-*")
