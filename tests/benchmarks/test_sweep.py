from benchmarks import sweep
from fixtures.sim import DIGITS


def test_a_failure_is_tried_again_and_a_pass_is_kept(tmp_path, monkeypatch, capsys):
    arguments = [str(DIGITS), "--only=neutron", f"--results={tmp_path}"]
    healthy = sweep.BOARDS["neutron"]
    broken = f"{healthy}\nsimulator_options: {{faults: [zero-output]}}"
    for profile, status, cell in ((broken, 1, "failed"), (healthy, 0, "passed"), ("", 0, "passed")):
        monkeypatch.setitem(sweep.BOARDS, "neutron", profile)
        assert sweep.main(arguments) == status
        assert f"| `digits_int8` | {cell}: " in capsys.readouterr().out
