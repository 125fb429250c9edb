"""Keeping each graph's compiled cache apart from every other graph's.

The Ethos-U and VX delegates run whatever they find at ``cache_file_path``, whichever model was
loaded. So a small file beside the cache names the model that it belongs to.
"""

from __future__ import annotations

from collections.abc import Mapping
from shlex import quote

from pytest_npu.board.link import Link
from pytest_npu.model import Model

_OPTION = "cache_file_path"
#: Claims a cache that is empty, and prints the owner's hash. Ethos-U's is a folder, VX's a file.
_CLAIM = """
if [ ! -e {mark} ]; then
  if [ -d {path} ]; then held=$(ls -A {path}); elif [ -s {path} ]; then held=yes; else held=; fi
  if [ -n "$held" ]; then echo unknown; else echo {sha256} > {mark}; fi
fi
owner=$(cat {mark} 2>/dev/null); echo "$owner"
if [ "$owner" != {sha256} ] && [ -d {path} ]; then mkdir -p {other}; fi
"""


def with_own_cache(
    link: Link, model: Model, options: Mapping[str, object]
) -> tuple[Mapping[str, object], list[str]]:
    """The delegate's options with a cache that only ``model`` uses, and any caveat."""
    if not (path := str(options.get(_OPTION) or "")):
        return options, []
    stem = path.rstrip("/")
    other = f"{stem}.{model.sha256[:12]}"
    names = {"path": path, "mark": f"{stem}.model", "other": other, "sha256": model.sha256}
    script = _CLAIM.format_map({key: quote(value) for key, value in names.items()})
    owner = link.run(script).stdout.strip()
    if owner == model.sha256:
        return options, []
    caveat = f"the cache at {path} was not used, since it is not known which model it was made from"
    return {**options, _OPTION: other}, [caveat] if owner == "unknown" else []


def without_cache(options: Mapping[str, object]) -> Mapping[str, object]:
    """For the edited copies that a check loads once."""
    return {name: value for name, value in options.items() if name != _OPTION}
