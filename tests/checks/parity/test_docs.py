"""The Python examples of docs/parity.md."""

import re
import shutil
from pathlib import Path

ROOT = Path(__file__).parents[3]


def test_the_examples(pytester):
    shutil.copytree(ROOT / "fixtures/models", pytester.path / "models")
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/parity.md").read_text(), re.S)
    pytester.makepyfile("\n".join(examples))
    pytester.runpytest_subprocess("--board", "sim-imx95").assert_outcomes(passed=5)
