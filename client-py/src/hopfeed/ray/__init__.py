"""Builds a store on a Ray cluster. This needs the `ray` extra."""

from importlib.util import find_spec

if find_spec("ray") is None:
    raise ImportError('hopfeed.ray needs Ray: pip install "hopfeed[ray]"')

from ._build import build

__all__ = ["build"]

build.__module__ = __name__
