"""The public names and their parameters, against `frozen/api.txt`.

Run this file as a script to add what is new to that list. It never drops a name or a parameter.
"""

import ast
import dataclasses
import dis
import importlib
import inspect
import pickle
import subprocess
import sys
from importlib.util import find_spec
from inspect import Parameter
from pathlib import Path

import hopfeed
import pytest
import torch
from hopfeed._view.data import PlainView
from hopfeed._view.hetero_data import HeteroView

FROZEN = Path(__file__).parent / "frozen/api.txt"
ON_USE = [name for names in hopfeed._ON_USE.values() for name in names]
# Each module, with the packages that it needs.
MODULES = {
    "hopfeed": ["torch_geometric"],
    "hopfeed.lightning": ["pytorch_lightning"],
    "hopfeed.nn": ["torch_geometric"],
    "hopfeed.pygod": ["pygod", "torch_geometric"],
    "hopfeed.ray": ["ray"],
    "hopfeed.relbench": [],
    "hopfeed.transforms": [],
}
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIABLE = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
# No script calls these by name.
NOT_PROMISED = {"__eq__", "__hash__", "__init__", "__replace__", "__repr__", "__str__"}
NOT_PROMISED |= {"__getstate__", "__setstate__", "__getattr__", "__setattr__", "__delattr__"}
NOT_PROMISED |= {"__annotate_func__", "propagate_type"}


def is_own(value):
    return value.__module__.partition(".")[0] == "hopfeed"


def spelled(parameters):
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def parameters_of(function):
    return [each for each in inspect.signature(function).parameters.values() if each.name != "self"]


def constructor(kind):
    """With the keywords that its `**options` hand on to hopfeed's base classes."""
    own, *bases = (vars(each)["__init__"] for each in kind.__mro__ if "__init__" in vars(each))
    found = {each.name: each for each in parameters_of(own)}
    if "options" in found:
        last = found.pop("options")
        for base in filter(is_own, filter(inspect.isfunction, bases)):
            keywords = (each for each in parameters_of(base) if each.default is not each.empty)
            for each in keywords:
                found.setdefault(each.name, each.replace(kind=each.KEYWORD_ONLY))
        found["options"] = last
    return spelled(found.values())


def members(kind):
    """Those that hopfeed defines: by name, a method's parameters, or nothing for an attribute."""
    found = {}
    for base in filter(is_own, reversed(kind.__mro__)):
        if dataclasses.is_dataclass(base):
            found |= {each.name: "" for each in dataclasses.fields(base)}
        elif init := vars(base).get("__init__"):
            steps = dis.get_instructions(init)
            found |= {each.argval: "" for each in steps if each.opname == "STORE_ATTR"}
        for name, value in vars(base).items():
            if inspect.isfunction(value):
                found[name] = spelled(parameters_of(value))
            elif not name.startswith("_"):
                found[name] = ""
    return {
        name: parameters
        for name, parameters in found.items()
        if (not name.startswith("_") or name.endswith("__")) and name not in NOT_PROMISED
    }


def test_a_star_import_leaves_pythons_open_alone():
    assert "open" not in hopfeed.__all__


def public(module):
    loaded = importlib.import_module(module)
    names = [*loaded.__all__, *([*ON_USE, "open"] if loaded is hopfeed else ())]
    return {f"{module}.{name}": getattr(loaded, name) for name in names}


def surface(module):
    """By name, the parameters. ``A < B`` is the name for a class's being a subclass."""
    found = {}
    for path, value in public(module).items():
        if not inspect.isclass(value):
            found[path] = spelled(parameters_of(value))
        elif issubclass(value, Exception):
            found |= {f"{path} < {base.__name__}": "" for base in value.__mro__[1:-2]}
        else:
            # Only hopfeed makes these, so their constructors are not promised.
            is_made = value.__name__ in ("Block", "HeteroBatch", "PairGraph", "RemoteData")
            has_own = inspect.isfunction(value.__init__) and is_own(value.__init__)
            found[path] = constructor(value) if has_own and not is_made else ""
            found |= {f"{path}.{name}": each for name, each in members(value).items()}
    if module == "hopfeed":
        for form, kind in (("plain", PlainView), ("hetero", HeteroView)):
            own = members(kind).items() - members(hopfeed.RemoteData).items()
            found |= {f"hopfeed.RemoteData[{form}].{name}": each for name, each in own}
    return found


def frozen():
    parts = (line.partition("(") for line in FROZEN.read_text().splitlines())
    return {name: bracket + rest for name, bracket, rest in parts}


def parsed(text):
    """Parameters from their spelling, in which a default is a literal or one of torch's dtypes."""
    lambda_ = ast.parse(f"lambda {text[1:-1]}: None", mode="eval")
    return inspect.signature(eval(compile(lambda_, "api.txt", "eval"), {"torch": torch})).parameters


def keeps(now, then):
    """Whether every call that fitted `then` means the same with `now`."""
    if not (now and then):
        return bool(now) or not then
    now, then = parsed(now), parsed(then)
    for place, old in enumerate(then.values()):
        if old.kind in VARIABLE:
            if not any(each.kind == old.kind for each in now.values()):
                return False
        elif (
            (new := now.get(old.name)) is None
            or new.kind not in (old.kind, Parameter.POSITIONAL_OR_KEYWORD)
            or (old.kind in POSITIONAL and list(now).index(old.name) != place)
            or (old.default is not old.empty and repr(new.default) != repr(old.default))
        ):
            return False
    added = (each for name, each in now.items() if name not in then)
    return all(each.kind in VARIABLE or each.default is not each.empty for each in added)


def check_frozen_names(module):
    def module_of(name):
        return max((each for each in MODULES if name.startswith(f"{each}.")), key=len)

    now = surface(module)
    then = {name: each for name, each in frozen().items() if module_of(name) == module}
    assert then
    gone = [name for name in then if name not in now]
    assert not gone, gone
    changed = {name: now[name] for name in then if not keeps(now[name], then[name])}
    assert not changed, changed


def check_pickling(module):
    for path, value in public(module).items():
        assert value.__module__ == module, path
        assert pickle.loads(pickle.dumps(value)) is value, path


def check(module):
    check_frozen_names(module)
    check_pickling(module)


@pytest.mark.parametrize("module", MODULES)
def test_public_names_take_what_they_took_and_give_their_public_module(module):
    if missing := [name for name in MODULES[module] if not find_spec(name)]:
        pytest.skip(f"{module} needs {missing}")
    if module == "hopfeed.ray":
        # Ray reads its settings when it is imported, and the tests' cluster has its own.
        command = [sys.executable, "-c", f"import test_api; test_api.check({module!r})"]
        subprocess.run(command, cwd=Path(__file__).parent, check=True)
    else:
        check(module)


@pytest.mark.parametrize(
    ("now", "is_kept"),
    [
        ("(a, b=1, *, c=2, **options)", True),
        ("(a, b=1, new=0, *, other=0, c=2, **rest)", True),
        ("(a=0, b=1, c=2, **options)", True),
        ("(a, *, c=2, **options)", False),
        ("(a, renamed=1, *, c=2, **options)", False),
        ("(a, new=0, b=1, *, c=2, **options)", False),
        ("(a, *, b=1, c=2, **options)", False),
        ("(a, b=True, *, c=2, **options)", False),
        ("(a, b=1, *, c, **options)", False),
        ("(a, b=1, *, c=2, needed, **options)", False),
        ("(a, b=1, *, c=2)", False),
        ("", False),
    ],
)
def test_only_additions_keep_a_signature(now, is_kept):
    assert keeps(now, "(a, b=1, *, c=2, **options)") == is_kept


if __name__ == "__main__":
    listed = frozen()
    for each in MODULES:
        for name, now in surface(each).items():
            if keeps(now, listed.get(name, "")):
                listed[name] = now
    FROZEN.write_text("".join(f"{name}{listed[name]}\n" for name in sorted(listed)))
