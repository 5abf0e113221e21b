"""Watches a model run on a probe, and notes how each tensor follows from the inputs.

What cannot be done in batches is noted as a refusal, which counts only if it reaches the result.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._base.errors import ArgumentError
from .._view.graph import GraphType
from .probe import Probe
from .sums import Normalisation
from .trees import leaves, mapped
from .values import Computed, Edges, Operation, RowCount, Value

# These give no tensor, and depend on no value in one. Properties are all `__get__`.
_ABOUT_FORM = frozenset(
    {"__get__", "__hash__", "__len__", "__repr__", "__format__", "dim", "element_size", "numel"}
    | {"get_device", "is_complex", "is_contiguous", "is_floating_point", "ndimension", "nelement"}
    | {"result_type", "size", "stride", "type"}
)


class UntraceableError(ArgumentError):
    """The model's Python code looks at the values in a tensor."""


@dataclass(frozen=True)
class Refusal:
    reason: str


Note = Value | Edges | Normalisation | Refusal


class Recorder(TorchFunctionMode):
    def __init__(self, probe: Probe) -> None:
        super().__init__()
        self.probe, self.is_paused = probe, False
        # The modules that are running, outermost first.
        self.places = ["the model"]
        # By `id`, which holding the tensor keeps unique. The number is its version.
        self._notes: dict[int, tuple[Tensor, int, Note]] = {}
        self._samples: dict[Value, Tensor] = {}

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_paused, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = was_paused

    def note(self, tensor: Tensor, note: Note) -> None:
        if tensor.is_inference():
            note = Refusal(f"{self.places[-1]} turns on inference_mode; use torch.no_grad there")
        self._notes[id(tensor)] = (tensor, _version(tensor), note)
        if isinstance(note, Value):
            self._samples[note] = tensor.clone()

    def noted(self, leaf: Any) -> Any:
        """What an argument stands for. A constant stands for itself."""
        if type(leaf) is int and leaf in self.probe.owners:
            return RowCount(self.probe.owners[leaf])
        if id(leaf) not in self._notes:
            return leaf
        _, version, note = self._notes[id(leaf)]
        with self.paused():
            if version == _version(leaf) or isinstance(note, Refusal):
                return note
        return Refusal(
            f"{self.places[-1]} uses a tensor after changing it in place through a view of it; "
            "make a new tensor there, or pass that part as a function in a list of steps"
        )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.is_paused:
            return func(*args, **(kwargs or {}))
        with self.paused():
            name = getattr(func, "__name__", str(func))
            return self.record(func, (_without_templates(name, args), kwargs or {}), name)

    def record(
        self,
        function: Callable[..., Any],
        call: tuple[Any, Any],
        name: str,
        explain: Callable[[Operation, Any, Tensor], Note] | None = None,
    ) -> Any:
        """Makes the call, and notes each tensor that it makes or changes as `explain` says."""
        arguments, given = mapped(self.noted, call), leaves(call, Tensor)
        versions = list(map(_version, given))
        result = function(*call[0], **call[1])
        if not leaves(arguments, Note | RowCount):
            return result
        changed = {id(t) for t, old in zip(given, versions, strict=True) if _version(t) != old}
        made = leaves(result, Tensor)
        if not (made or changed or name in _ABOUT_FORM) and leaves(arguments, Note):
            raise UntraceableError(
                f"{self.places[-1]} takes values out of a tensor with `{name}`, so what it does "
                "cannot be recorded; pass the model as a list of steps, each of which needs only "
                "a node's own row, or its in-edges too"
            )
        refusals, skipped = leaves(arguments, Refusal), set(map(id, given)) - changed
        for index, tensor in enumerate(made + given):
            if id(tensor) in skipped:
                continue
            skipped.add(id(tensor))
            operation = Operation(function, index, is_in_place=bool(changed))
            if refusals:
                self.note(tensor, refusals[0])
            elif explain:
                self.note(tensor, explain(operation, arguments, tensor))
            else:
                self.note(tensor, self.row_by_row(operation, arguments, tensor, f"`{name}` in "))
        return result

    def row_by_row(
        self, operation: Operation, arguments: Any, tensor: Tensor, prefix: str = ""
    ) -> Value | Refusal:
        what = prefix + self.places[-1]
        if leaves(arguments, Edges | Normalisation):
            return Refusal(
                f"{what} works on edge_index outside a message-passing layer; make such changes "
                "before hopfeed.build or with edge_mask, and infer only the model's node encoder"
            )
        owners = {each.owner for each in leaves(arguments, Value | RowCount)}
        if len(owners) == 1 and (value := self.checked(operation, [arguments], tensor, owners)):
            return value
        return Refusal(
            f"{what} mixes the rows of different nodes, depends on their count or order, or is "
            "random, so batches cannot give what the whole graph would; infer the part of the "
            "model before it, or use a form that works row by row"
        )

    def checked(
        self,
        operation: Operation,
        layouts: Iterable[Any],
        tensor: Tensor,
        owners: Iterable[GraphType],
    ) -> Computed | None:
        """With the first layout of the arguments in which batches give the tensor's rows."""
        counted = [size for size in tensor.shape if size in self.probe.owners]
        if len(counted) != 1 or (owner := self.probe.owners[counted[0]]) not in owners:
            return None
        shape = tuple(-1 if size == counted[0] else size for size in tensor.shape)
        values = (Computed(owner, shape, tensor.dtype, operation, each) for each in layouts)
        return next((value for value in values if self.agrees(value, tensor)), None)

    def agrees(self, value: Computed, tensor: Tensor) -> bool:
        return self.probe.agrees_in_batches(value, tensor, self._samples)


def _version(tensor: Tensor) -> int:
    """It goes up at each change in place, also through a view."""
    return 0 if tensor.is_inference() else tensor._version


def _without_templates(name: str, args: Any) -> Any:
    """Replaces an argument of which only the dtype and the device count."""
    place = 0 if name.startswith("new_") else 1 if name in ("to", "type_as") else len(args)
    if place < len(args) and isinstance(args[place], Tensor):
        return (*args[:place], args[place].new_empty(0), *args[place + 1 :])
    return args
