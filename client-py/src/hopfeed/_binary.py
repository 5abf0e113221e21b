"""Finds the `hopfeed` command."""

import os
import shutil
from importlib import metadata

from ._errors import ServerError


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
        "the hopfeed program was not found; install the hopfeed-server wheel in this environment, "
        "or build it with `cargo install` and put it on PATH or name it in HOPFEED_BIN"
    )


def _from_wheel() -> str | None:
    """The environment may not be activated, or PATH may lead to another version."""
    try:
        files = metadata.files("hopfeed-server") or []
    except metadata.PackageNotFoundError:
        return None
    paths = (os.path.abspath(str(each.locate())) for each in files if each.name == "hopfeed")
    return next(filter(None, map(shutil.which, paths)), None)
