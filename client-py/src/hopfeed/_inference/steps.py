"""A model that is given as a list of layers and functions, and the parameters of any model."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch_geometric.nn as pyg

from .._base.errors import ArgumentError

# By name, whether it is required.
Parameters = dict[str, bool]


def parameters_of(function: Any) -> Parameters:
    if isinstance(function, Steps):
        return function.wanted
    if isinstance(function, pyg.Sequential):
        return dict.fromkeys(function.signature.param_dict, True)
    try:
        signature = inspect.signature(getattr(function, "forward", function))
    except ValueError:
        # torch's builtins, such as `torch.relu`.
        return {"x": True}
    return {
        name: each.default is each.empty
        for name, each in signature.parameters.items()
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    }


class Step(torch.nn.Module):
    """Like a message-passing layer, it is run whole where its parts cannot be recorded."""

    def __init__(self, number: int, function: Callable[..., Any]) -> None:
        super().__init__()
        if not callable(function):
            raise ArgumentError(f"step {number} is {function!r}; give a module or a function")
        self.function = function
        self.place = f"step {number} ({getattr(function, '__name__', type(function).__name__)})"
        self.wanted = dict(list(parameters_of(function).items())[1:])
        is_of_dicts = isinstance(function, pyg.HeteroConv)
        self.takes_edges = is_of_dicts or next(iter(self.wanted), "").startswith("edge_index")
        if self.takes_edges and self.wanted:
            del self.wanted[next(iter(self.wanted))]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


class Steps(torch.nn.Module):
    def __init__(self, functions: Sequence[Callable[..., Any]]) -> None:
        super().__init__()
        steps = [Step(number, each) for number, each in enumerate(functions)]
        self.steps = torch.nn.ModuleList(steps)
        self.wanted = {"x": True, "edge_index": True}
        for step in steps:
            for name, is_required in step.wanted.items():
                self.wanted[name] = self.wanted.get(name, False) or is_required

    def forward(self, x: Any, edge_index: Any, **others: Any) -> Any:
        for step in self.steps:
            assert isinstance(step, Step)
            named = {name: each for name, each in others.items() if name in step.wanted}
            x = step(x, edge_index, **named) if step.takes_edges else step(x, **named)
        return x
