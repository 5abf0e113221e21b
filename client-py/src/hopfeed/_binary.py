"""Finds the `hopfeed` command."""

import os
import shutil

from ._errors import ServerError


def find_binary() -> str:
    name = os.environ.get("HOPFEED_BIN") or "hopfeed"
    if found := shutil.which(name):
        return found
    raise ServerError(
        f"the program {name!r} was not found; build it with `cargo build --release`, and put it "
        "on PATH or name it in HOPFEED_BIN"
    )
