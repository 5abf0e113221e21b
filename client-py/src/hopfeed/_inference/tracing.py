"""Turns a model into values, and shows on a second probe that they are the same model."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from .._base.errors import ArgumentError, Error
from .._view.graph import GraphType
from .arguments import Arguments, sampled_rows
from .layers import watching
from .probe import Probe, is_close
from .recorder import Recorder, Refusal
from .rewriting import rewritten
from .trees import leaves, mapped
from .values import Computed, Edges, Input, Value, in_order


@contextmanager
def _restored(model: torch.nn.Module) -> Iterator[None]:
    """Undoes every assignment to an attribute of its modules."""
    saved = [(vars(module), dict(vars(module))) for module in model.modules()]
    try:
        yield
    finally:
        for attributes, before in saved:
            attributes.clear()
            attributes.update(before)


@contextmanager
def _in_full_precision() -> Iterator[None]:
    """With TF32, batches and the whole graph would differ by more than `is_close` allows."""
    backends: Any = torch.backends
    owners, is_by_op = [backends.cuda.matmul, backends.cudnn], hasattr(backends, "fp32_precision")
    name, exact = ("fp32_precision", "ieee") if is_by_op else ("allow_tf32", False)
    if is_by_op:
        owners[1:] = backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul
    with ExitStack() as restore:
        for owner in owners:
            if (before := getattr(owner, name)) not in (exact, "none"):
                restore.callback(setattr, owner, name, before)
                setattr(owner, name, exact)
        yield


@contextmanager
def borrowed(model: torch.nn.Module, device: torch.device | None) -> Iterator[torch.device]:
    """In eval mode, without gradients or cached graphs. Yields the device that it is on."""
    tensors = list(itertools.chain(model.parameters(), model.buffers()))
    if any(map(torch.nn.parameter.is_lazy, tensors)):
        raise ArgumentError("the model has lazy parameters that are unset; train or load it first")
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise ArgumentError("TorchScript cannot be recorded; pass the model that was scripted")
    home = tensors[0].device if tensors else torch.device("cpu")
    with torch.inference_mode(False), torch.no_grad(), _restored(model):
        model.eval()
        for module in model.modules():
            # So that nothing which a probe leaves in a buffer stays there.
            module._buffers = mapped(
                lambda each: each if each is None else each.clone(), module._buffers
            )
            if vars(module).get("cached") is True:
                caches = (name for name in vars(module) if name.startswith("_cached_"))
                vars(module).update(dict.fromkeys(caches), cached=False)
        if device in (None, home):
            yield home
            return
        assert device
        try:
            model.to(device)
            yield device
        finally:
            model.to(home)


class Tracing:
    def __init__(
        self,
        model: torch.nn.Module,
        arguments: Arguments,
        types: list[GraphType],
        device: torch.device,
    ) -> None:
        self._model, self._arguments = model, arguments
        tensors: list[Any] = [*model.parameters(), *model.buffers(), *arguments.inputs]
        taken = {size for each in tensors for size in each.shape}
        taken |= {n for each in model.modules() for n in vars(each).values() if type(n) is int}
        self._first = Probe(types, taken, device)
        self._second = Probe(types, taken | set(self._first.owners), device)
        for value in arguments.inputs:
            rows = sampled_rows(value)
            self._first.take_rows(value, rows)
            self._second.take_rows(value, rows)

    @_in_full_precision()
    def outputs(self, transform: Callable[[Any], Any], choose: Callable[[Any], Any]) -> Any:
        """A value, or a dict of them. `choose` leaves out the results that are not wanted."""
        self._settle_dtypes()
        self._check_optional()
        outputs = rewritten(self._record(lambda result: choose(transform(result))))
        batch, expected = self._second.whole(), choose(transform(self._run(self._second)))
        try:
            for value in in_order(leaves(outputs)):
                if isinstance(value, Computed):
                    batch.rows[value] = value.compute(batch)
            pairs = zip(leaves(outputs), leaves(expected), strict=True)
            is_same = all(is_close(batch.rows[value], own, 0.02) for value, own in pairs)
        except (RuntimeError, IndexError, ValueError):
            is_same = False
        if not is_same:
            raise ArgumentError(
                "the model does not do on a second small graph what it did on the first: it "
                "depends on the graph's size, keeps state, or runs code that torch cannot watch; "
                "pass it as a list of steps, each of which needs only a node's own row, or its "
                "in-edges too"
            )
        return outputs

    def _run(self, probe: Probe, also: str | None = None) -> Any:
        with _restored(self._model):
            return self._arguments.call(probe.filled, also)

    def _settle_dtypes(self) -> None:
        """Widening loses nothing. Other casts are made only for a model that needs them."""
        floats = (each.dtype for each in self._model.parameters() if each.is_floating_point())
        dtype, inputs = next(floats, torch.float32), self._arguments.inputs
        inexact = [each for each in inputs if each.dtype.is_floating_point]
        narrower = [each for each in inexact if each.dtype.itemsize < dtype.itemsize]
        for cast in (narrower, inexact, self._arguments.features()):
            for value in cast:
                value.dtype = dtype
            try:
                self._run(self._first)
                return
            except Error:
                raise
            except Exception as error:
                failure = error
        raise ArgumentError(
            f"the model fails on a small random graph, given {list(self._arguments.given)}: "
            f"{failure!r}; choose its columns with inputs, and index any weight that has a row "
            "for each node by a parameter n_id"
        ) from failure

    def _check_optional(self) -> None:
        for name in self._arguments.optional:
            try:
                results = [leaves(self._run(self._first, also), Tensor) for also in (name, None)]
            except Exception:
                # Then it was not trained with that column.
                continue
            # A random model is refused later, by the name of what is random.
            again = leaves(self._run(self._first), Tensor)
            if all(map(is_close, again, results[1])) and not all(map(is_close, *results)):
                raise ArgumentError(
                    f"the model's results depend on its optional {name!r}, and the view has such "
                    f"a column; pass inputs={{{name!r}: {name.removesuffix('_dict')!r}}} if it was "
                    f"trained with that, or else inputs={{{name!r}: None}}"
                )

    def _record(self, finish: Callable[[Any], Any]) -> Any:
        recorder = Recorder(self._first)

        def fill(leaf: Any) -> Any:
            with recorder.paused():
                tensor = self._first.filled(leaf)
                if isinstance(leaf, Input | Edges):
                    recorder.note(tensor, leaf)
            return tensor

        with _restored(self._model), watching(recorder, self._model):
            result = self._arguments.call(fill)
            recorder.places = ["transform"]
            result = finish(result)
        outputs = mapped(recorder.noted, result)
        if refusals := leaves(outputs, Refusal):
            raise ArgumentError(refusals[0].reason)
        for each in outputs.values() if isinstance(outputs, dict) else [outputs]:
            if not isinstance(each, Value) or each.owner.is_edge_type:
                raise ArgumentError(
                    "the result must be a tensor with a row for each node, computed from the "
                    "inputs, or a dict of those; pick one with transform, as `lambda out: out[0]`"
                )
        return outputs
