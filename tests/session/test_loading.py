"""What is loaded on the board: reloads, the copies that checks make, and delegates' caches."""

import sys

import pytest
from ai_edge_litert.schema_py_generated import SignatureDefT, TensorMapT

from fixtures.parity import sim_board
from fixtures.sim import DIGITS, YOLO, sample
from pytest_npu import BoardError, NpuBoard
from pytest_npu.model import Model
from pytest_npu.model.tflite.edit import pack, unpack
from pytest_npu.session.entry import entry_of
from pytest_npu.session.requirements import caveats


@pytest.fixture
def board(request, tmp_path):
    with sim_board(getattr(request, "param", "sim-imx95"), tmp_path / "artifacts") as board:
        yield board


@pytest.fixture
def loads(board, monkeypatch):
    """Each model that is loaded on the NPU, with its delegate's options."""
    seen, open_model = [], board.agent.open

    def record(model, options):
        seen.append((model, options.delegate_options))
        return open_model(model, options)

    monkeypatch.setattr(board.agent, "open", record)
    return seen


def test_views_follow_a_reload(board):
    npu = board.cpu_interpreter(DIGITS)
    given = npu.tensor(npu.get_input_details()[0]["index"])
    got = npu.tensor(npu.get_output_details()[0]["index"])
    first, second = sample(npu, 1), sample(npu, 2)
    wanted, stale = npu.run(*second)[0], npu.run(*first)[0]
    assert (wanted != stale).any()
    NpuBoard(board).power_cycle()
    given()[...] = second[0]
    npu.invoke()
    assert (got() == wanted).all()


def test_a_signature_runner_follows_a_reload(board):
    root, entry, x, y = unpack(Model.load(DIGITS)), SignatureDefT(), TensorMapT(), TensorMapT()
    x.name, (x.tensorIndex,) = "x", root.subgraphs[0].inputs
    y.name, (y.tensorIndex,) = "y", root.subgraphs[0].outputs
    entry.signatureKey, entry.inputs, entry.outputs = "main", [x], [y]
    root.signatureDefs = [entry]
    npu = board.interpreter(pack(root))
    runner = npu.get_signature_runner()
    inputs = dict(zip(runner.get_input_details(), sample(npu), strict=True))
    (before,) = runner(**inputs).values()
    NpuBoard(board).power_cycle()
    (after,) = runner(**inputs).values()
    assert (after == before).all()
    with pytest.raises(ValueError, match="absent"):
        npu.get_signature_runner("absent")


@pytest.mark.parametrize("folder", [False, True])
def test_no_two_graphs_share_a_cache(board, loads, tmp_path, folder):
    cache = tmp_path / "my cache"
    if folder:
        cache.mkdir()
    for model in (DIGITS, YOLO, DIGITS):
        with board.interpreter(model, delegate_options={"cache_file_path": cache}) as npu:
            npu.assert_parity()
    cached = [(m.sha256, str(o["cache_file_path"])) for m, o in loads if "cache_file_path" in o]
    digits, yolo = Model.load(DIGITS).sha256, Model.load(YOLO).sha256
    assert set(cached) == {(digits, str(cache)), (yolo, f"{cache}.{yolo[:12]}")}
    assert len(loads) > len(cached)
    assert (tmp_path / f"my cache.{yolo[:12]}").is_dir() == folder
    assert [caveat for caveat in caveats(board.log) if "cache" in caveat] == []


def test_a_cache_of_unknown_origin_is_left_alone(board, loads, tmp_path):
    (tmp_path / "old.nb").write_bytes(b"another graph")
    board.interpreter(DIGITS, delegate_options={"cache_file_path": tmp_path / "old.nb"})
    assert loads[0][1]["cache_file_path"] != tmp_path / "old.nb"
    assert "old.nb was not used" in caveats(board.log)[0]


@pytest.mark.parametrize("board", ["sim-imx95-bsp6.12"], indirect=True)
def test_no_copy_from_another_converter_is_loaded(board, loads, tmp_path):
    with board.interpreter(DIGITS, convert=True):
        shipped = loads[0][0]
    other = tmp_path / "neutron-converter"
    other.write_text(
        f"#!{sys.executable}\n"
        "import sys, pytest_npu.sim.hardware as hardware\n"
        "hardware.MICROCODE ^= 1\n"
        "from pytest_npu.sim.converter import main\n"
        "sys.exit(main())\n"
    )
    other.chmod(0o755)
    board.settings = type(board.settings)(converter=str(other), artifacts=tmp_path)
    parity = board.interpreter(shipped.data, source=DIGITS).assert_parity()
    assert {board.stack.compiler(model).microcode for model, _ in loads} == {
        board.stack.compiler(shipped).microcode
    }
    assert "microcode" in " ".join(parity.caveats)


def test_a_model_that_did_not_load_is_in_the_record(board):
    board.control.set_faults(["delegate-missing"])
    with pytest.raises(BoardError) as caught:
        board.interpreter(DIGITS, name="digits")
    (model,) = entry_of(board, board.log.evidence(), caught.value)["models"]
    assert (model["name"], model["loaded"]) == ("digits", False)
