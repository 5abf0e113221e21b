"""Finds the `hopfeed` command, and writes its flags."""

import os
import shutil
from importlib import metadata

from .._base.arguments import whole_number
from .._base.errors import ServerError


def find_binary() -> str:
    if name := os.environ.get("HOPFEED_BIN"):
        if found := shutil.which(os.path.expanduser(name)):
            return found
        raise ServerError(
            f"HOPFEED_BIN is {name!r}, which is no program that can be run; give it the path of "
            "the hopfeed program, or unset it"
        )
    if found := _from_wheel() or shutil.which("hopfeed"):
        return found
    raise ServerError(
        "the hopfeed program was not found; install hopfeed's wheel, which holds it, or build it "
        "with `cargo install` and put it on PATH or name it in HOPFEED_BIN"
    )


def size_flag(name: str, size: int | str | None, least: int = 1) -> list[str]:
    """For an argument that is a number of bytes, a size such as "2GB", or None."""
    if size is None:
        return []
    size = size if isinstance(size, str) else whole_number(name, size, least)
    return [f"--{name.replace('_', '-')}={size}"]


def _from_wheel() -> str | None:
    """The environment may not be activated, or PATH may lead to another version."""
    try:
        files = metadata.files("hopfeed") or []
    except metadata.PackageNotFoundError:
        return None
    paths = (os.path.abspath(str(each.locate())) for each in files if each.name == "hopfeed")
    return next(filter(None, map(shutil.which, paths)), None)
