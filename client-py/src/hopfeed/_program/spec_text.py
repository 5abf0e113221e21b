"""Writes the keys and values of a spec, with all that could be syntax escaped."""

import json
import re
from collections.abc import Mapping
from typing import Any

from .._base.errors import ArgumentError


def spec_key(*names: str) -> str:
    """Of a type or a column, or of the three names of an edge type."""
    for name in names:
        if not isinstance(name, str) or "/" in name or not name.isprintable():
            raise ArgumentError(f"{name!r} is no name; use printable text without '/'")
    return spec_value("/".join(names))


def spec_value(value: Any) -> str:
    """In ASCII, and on one line."""
    if isinstance(value, str):
        escaped = re.sub(r"[^\w/]", lambda c: f"\\U{ord(c[0]):08x}", value, flags=re.ASCII)
        return f'"{escaped}"'
    if isinstance(value, Mapping):
        return f"{{{', '.join(f'{spec_value(k)} = {spec_value(v)}' for k, v in value.items())}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(spec_value, value))}]"
    return json.dumps(value)
