"""The package has no import circle, and no two public classes share a name."""

import ast
import graphlib
from collections import defaultdict
from pathlib import Path

import grimp

import pytest_npu


def circles(package):
    """Circles of imports, counting those in functions and under `TYPE_CHECKING`."""
    graph = grimp.build_graph(package, cache_dir=None)
    imports = {
        name: sorted(graph.find_modules_directly_imported_by(name) - {name})
        for name in sorted(graph.modules)
    }
    found = []
    while True:
        try:
            graphlib.TopologicalSorter(imports).prepare()
            return found
        except graphlib.CycleError as error:
            circle = error.args[1][::-1]
            found.append(" -> ".join(circle))
            imports[circle[0]].remove(circle[1])


def classes_defined_twice(folder):
    name2files = defaultdict(list)
    for file in sorted(folder.rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                name2files[node.name].append(file.relative_to(folder).as_posix())
    return {name: files for name, files in name2files.items() if len(files) > 1}


def test_no_import_circle():
    found = circles("pytest_npu")
    assert not found, "\n".join(found)


def test_no_public_class_name_is_defined_twice():
    found = classes_defined_twice(Path(pytest_npu.__file__).parent)
    assert not found, "\n".join(f"{name}: {', '.join(files)}" for name, files in found.items())


def test_both_faults_are_found_and_a_re_export_is_none(tmp_path, monkeypatch):
    files = {
        "__init__": "from tangle.a import Twin",
        "a": "from tangle import c\nclass Twin: ...\nclass _Own: ...\ndef f():\n import tangle.b",
        "b": "from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n from tangle.a import f",
        "c": "class Twin: ...\nclass _Own: ...",
    }
    (folder := tmp_path / "tangle").mkdir()
    for name, text in files.items():
        (folder / f"{name}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    assert circles("tangle") == ["tangle.a -> tangle.b -> tangle.a"]
    assert classes_defined_twice(folder) == {"Twin": ["a.py", "c.py"]}
