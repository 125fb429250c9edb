"""What the kernel logs about others is a caveat; what it logs about the NPU fails the test."""

from fixtures.project import by_name

HELPERS = """
CMA = "cma: cma_alloc: linux,cma: alloc failed, req-size: 2025 pages, ret: -12"
OOM = "Out of memory: Killed process 812 (weston) total-vm:912340kB, anon-rss:511220kB"
SEGV = "python3[77]: segfault at 0 ip 0000ffff8 sp 0000ffffc error 4 in python3.12[400000+2000]"
M7 = "remoteproc remoteproc1: crash detected in imx-rproc: type watchdog"
NPU = "remoteproc remoteproc0: crash detected in neutron-rproc: type watchdog"

@pytest.fixture
def log(npu_board):
    def log(*lines):
        for line in lines:
            npu_board.run(f"echo '{line}' | tee /dev/kmsg", check=True)
    return log

@pytest.fixture
def answered(npu_interpreter):
    npu = npu_interpreter(MODEL)
    npu.run(*zeros(npu))
    return npu
"""


def test_on_an_imx95(project):
    project.tests(
        HELPERS
        + """
@pytest.mark.parametrize("line", [CMA, OOM, SEGV, M7], ids="cma oom segv m7".split())
def test_passed_beside(answered, log, remoteproc, line):
    log(line)
    remoteproc.assert_healthy()
def test_passed_alone(answered): pass
def test_passed_with_no_model(log): log(OOM)
def test_passed_having_seen_the_crash(log, remoteproc):
    log(NPU)
    assert remoteproc.events[-1].kind == "crash"

def test_failed_with_no_answer(npu_interpreter, log):
    npu_interpreter(MODEL)
    log(CMA)
def test_failed_when_the_npu_crashed_too(answered, log): log(M7, CMA, NPU)
def test_failed_having_used_the_processor(answered, log, remoteproc):
    remoteproc["imx-rproc"].start()
    log(M7)
def test_failed_when_it_was_the_models_process(answered, log, npu_board):
    import signal
    agent = npu_board._board.agent.connection.process.pid
    def leaves(pid):
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        return [leaf for child in children for leaf in leaves(child)] or [int(pid)]
    for pid in leaves(agent):
        os.kill(pid, signal.SIGKILL)
    log(OOM)
def test_failed_by_a_command(log): log(NPU)
def test_failed_by_a_command_after_looking(log, remoteproc):
    remoteproc.assert_healthy()
    log(NPU)
def test_failed_by_a_commands_ioctl(log):
    log("neutron 4ab00004.imx95-neutron: Invalid ioctl. cmd=1075577096, arg=281474")
"""
    )
    result = project.run("--board=sim-imx95")
    texts = by_name(result)
    caveats = {row["name"]: row["npu"]["caveats"] for row in result.rows}
    assert caveats["test_passed_alone"] == []
    for name, words in {"cma": "cma_alloc", "oom": "weston", "m7": "imx-rproc"}.items():
        (caveat,) = caveats[f"test_passed_beside[{name}]"]
        assert words in caveat
    beside = [row["npu"] for row in result.rows if "beside" in row["name"]]
    assert [f for entry in beside for f in entry["findings"] if f["severity"] == "error"] == []
    assert "processor neutron-rproc crashed" in texts["test_failed_when_the_npu_crashed_too"]
    assert "SIGKILL" in texts["test_failed_when_it_was_the_models_process"]
    assert "remoteproc-crash" in texts["test_failed_by_a_command"]


def test_the_imx93s_cortex_m_is_the_npus_and_strict_allows_no_caveat(project):
    project.tests(
        HELPERS
        + """
def test_failed_by_its_processor(answered, log): log(M7)
def test_failed_by_a_caveat(answered, log): log(OOM)
def test_passed_with_none(answered): answered.assert_parity()
"""
    )
    texts = by_name(project.run("--board=sim-imx93", "-o", "npu_strict=true"))
    assert "remoteproc-crash" in texts["test_failed_by_its_processor"]
    assert "1 caveat, which --npu-strict forbids" in texts["test_failed_by_a_caveat"]
    assert "weston" in texts["test_failed_by_a_caveat"]
