"""The client's imports run downward only, as docs/architecture.md lists its packages."""

import ast
import re
from graphlib import TopologicalSorter
from importlib.util import resolve_name

from support import ROOT

SOURCE = ROOT / "client-py/src"


def imported_by(path):
    """Also inside functions, and for type checkers. A name may be that of a module or not."""
    package = ".".join(path.relative_to(SOURCE).parent.parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield module
            yield from (f"{module}.{each.name}" for each in node.names)


def imports():
    paths = {
        ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (SOURCE / "hopfeed").rglob("*.py")
    }
    # `from .. import _core` names the package too, and the core imports nothing.
    modules = paths.keys() - {"hopfeed"}
    return {name: set(imported_by(path)) & modules for name, path in paths.items()}


def depths():
    text = (ROOT / "docs/architecture.md").read_text()
    rows = text.split("| `client-py/src/hopfeed/` |")[1].split("\n\n")[0].splitlines()[2:]
    named = (re.findall(r"`(\w+)`", row.split("|")[1]) for row in rows)
    return {"": -1} | {name: depth for depth, names in enumerate(named) for name in names}


def layer_of(module):
    return module.partition(".")[2].partition(".")[0]


def test_packages_import_only_those_below_them():
    found, depth = imports(), depths()
    assert set(map(layer_of, found)) == depth.keys()
    upward = [
        (module, other)
        for module, others in found.items()
        for other in others
        if layer_of(other) != layer_of(module) and depth[layer_of(other)] <= depth[layer_of(module)]
    ]
    assert not upward


def test_no_modules_import_each_other():
    # `from . import messages` names its own package too.
    found = {name: others - {name.rpartition(".")[0]} for name, others in imports().items()}
    assert len(list(TopologicalSorter(found).static_order())) == len(found)
