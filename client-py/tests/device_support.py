"""A stand-in for CUDA and MPS. It computes on the CPU, and keeps books on what a GPU would do.

Each storage is tagged with the device or the pinned memory that it would be in. As on CUDA, an
operation that mixes devices raises. So does one that reads what another stream has written without
a wait for it. Whatever would make the host wait for the device is listed in `StandIn.waits`.
"""

import contextlib
import threading
from collections import Counter
from dataclasses import dataclass, field

import torch
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function

CPU = torch.device("cpu")
# The host needs their result, or their result's size.
WAITING = {
    *("item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose"),
    *("bincount", "nonzero", "argwhere", "unique", "unique_consecutive", "masked_select"),
}
PRODUCTS = {"linear", "matmul", "mm", "__matmul__"}
# They touch no values.
PASSIVE = {
    *("__get__", "__set__", "__len__", "size", "dim", "numel", "element_size", "stride"),
    *("is_floating_point", "is_complex", "is_contiguous", "is_inference", "data_ptr", "device"),
    *("untyped_storage", "_parse_to", "_has_compatible_shallow_copy_type", "__hash__"),
}
# As on CUDA, each thread has a current device of its own.
_current = threading.local()


class Stream:
    def __init__(self, device=None):
        # By stream, how many of its operations come before this stream's next one.
        self.clock = Counter()

    def record_event(self):
        return self.clock.copy()

    def wait_event(self, event):
        self.clock |= event


@dataclass
class Memory:
    """What the caching allocator would know of a storage on the device."""

    device: torch.device
    home: Stream
    # The stream of the last write, and its clock then.
    written: tuple[Stream, int] | None = None
    users: set[Stream] = field(default_factory=set)
    recorded: set[Stream] = field(default_factory=set)


def _tag(tensor, name):
    is_dense = tensor.layout == torch.strided
    return getattr(tensor.untyped_storage(), name, None) if is_dense else None


def _tensors(value):
    if isinstance(value, torch.Tensor):
        return [value]
    parts = value.values() if isinstance(value, dict) else value
    is_nested = isinstance(value, list | tuple | dict)
    return [each for part in parts for each in _tensors(part)] if is_nested else []


def _device_of(tensor):
    return memory.device if (memory := _tag(tensor, "memory")) else CPU


def _with_index(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    index = getattr(_current, "index", 0) if device.index is None else device.index
    return device if device.type == "cpu" else torch.device(device.type, index)


def _record_stream(tensor, stream):
    _tag(tensor, "memory").recorded.add(stream)


def _shown_to_modes(method):
    """torch 2.3 indexes a plain tensor without asking the mode."""

    def shown(*args):
        is_watched = has_torch_function(args[:1])
        return handle_torch_function(method, args[:1], *args) if is_watched else method(*args)

    return shown


def uses_tf32():
    matmul = torch.backends.cuda.matmul
    is_by_op = hasattr(torch.backends, "fp32_precision")
    return matmul.fp32_precision == "tf32" if is_by_op else matmul.allow_tf32


def _as_tf32(value):
    if not (isinstance(value, torch.Tensor) and value.dtype == torch.float32):
        return value
    return (value.view(torch.int32) & -(1 << 13)).view(torch.float32)


class StandIn(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.stream, self.waits, self._memories = Stream(), [], []
        # The bytes that went to the device, and those that were copied into pinned memory.
        self.uploaded = self.copied_to_pin = 0
        # The operations that the host has waited for.
        self._finished = Counter()

    def patch(self, monkeypatch):
        for name, value in {
            "is_available": lambda: True,
            "set_device": lambda index: monkeypatch.setattr(
                _current, "index", index, raising=False
            ),
            "Stream": Stream,
            "stream": self._on_stream,
            "current_stream": lambda device=None: self.stream,
            "device": lambda device: contextlib.nullcontext(),
            "mem_get_info": lambda device: (1 << 30, 1 << 30),
        }.items():
            monkeypatch.setattr(torch.cuda, name, value)
        monkeypatch.setattr(torch.Tensor, "record_stream", _record_stream)
        for name in ("__getitem__", "__setitem__"):
            monkeypatch.setattr(torch.Tensor, name, _shown_to_modes(getattr(torch.Tensor, name)))

    @contextlib.contextmanager
    def _on_stream(self, stream):
        before, self.stream = self.stream, stream
        try:
            yield
        finally:
            self.stream = before

    def count_unprotected(self):
        """The storages that the allocator could reuse while another stream still reads them."""
        return sum(bool(each.users - each.recorded - {each.home}) for each in self._memories)

    def _wait(self, reason):
        self.waits.append(reason)
        self._finished |= self.stream.clock

    def _read(self, tensor):
        if not (memory := _tag(tensor, "memory")) or not tensor.numel():
            return
        memory.users.add(self.stream)
        writer, tick = memory.written
        if max(self.stream.clock[writer], self._finished[writer]) < tick:
            raise RuntimeError("a stream reads what another may not have written yet")

    def _write(self, tensor, device):
        if not (memory := _tag(tensor, "memory")):
            memory = tensor.untyped_storage().memory = Memory(device, self.stream)
            self._memories.append(memory)
        self.stream.clock[self.stream] += 1
        memory.written = self.stream, self.stream.clock[self.stream]

    def _copied(self, source, target, device, non_blocking):
        self._read(source)
        if device != CPU:
            self._write(target, device)
        if _device_of(source) == device or not source.numel():
            return target
        if device != CPU:
            self.uploaded += source.nbytes
        # torch would first make a pageable copy of what has gaps.
        if not (non_blocking and _tag(source, "is_locked") and source.is_contiguous()):
            self._wait(f"a copy of {list(source.shape)} to {device}")
        return target

    def _to(self, tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], torch.Tensor):
            args = (_device_of(args[0]), args[0].dtype, *args[1:])
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        device = _device_of(tensor) if device is None else _with_index(device)
        result = tensor.to(dtype or tensor.dtype, copy=copy or device != _device_of(tensor))
        return result if result is tensor else self._copied(tensor, result, device, non_blocking)

    def _pin(self, tensor):
        if _device_of(tensor) != CPU:
            raise RuntimeError("only dense CPU tensors can be pinned")
        if not _tag(tensor, "is_locked"):
            tensor = tensor.clone()
            tensor.untyped_storage().is_locked = True
            self.copied_to_pin += tensor.nbytes
        return tensor

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        first = args[0] if args else None
        match func.__self__.__name__ if name == "__get__" else name:
            case "device" if name == "__get__":
                return _device_of(first)
            case "is_cpu" | "is_cuda" | "is_mps" as asked:
                return _device_of(first).type == asked.removeprefix("is_")
            case "to":
                return self._to(*args, **kwargs)
            case "cpu" | "cuda":
                return self._to(first, name, **kwargs)
            case "pin_memory":
                return self._pin(first)
            case "is_pinned":
                return bool(_tag(first, "is_locked"))
            case "copy_":
                self._read(first)
                result = func(*args, **kwargs)
                return self._copied(args[1], result, _device_of(first), kwargs.get("non_blocking"))
            case "numpy" | "__array__" if _device_of(first) != CPU:
                raise TypeError(f"can't convert {_device_of(first)} device type tensor to numpy")
        if name in PASSIVE:
            return func(*args, **kwargs)
        return self._compute(func, name, args, kwargs)

    def _compute(self, func, name, args, kwargs):
        inputs = _tensors([args, kwargs])
        device = self._common_device(name, args, inputs)
        if kwargs.get("device") is not None:
            device, kwargs["device"] = _with_index(kwargs["device"]), CPU
        pins = kwargs.pop("pin_memory", False)
        for each in inputs:
            self._read(each)
        if device != CPU:
            if name in WAITING or name in ("tensor", "as_tensor", "new_tensor"):
                self._wait(name)
            # cuBLAS takes a product of a few rows without tensor cores.
            if name in PRODUCTS and len(args[0]) > 8 and uses_tf32():
                args = (*map(_as_tf32, args[:2]), *args[2:])
        result = func(*args, **kwargs)
        if pins:
            result.untyped_storage().is_locked = True
        if device != CPU:
            if name == "as_tensor" and result is args[0] and not _tag(result, "memory"):
                result = result.clone()
            is_in_place = name == "__setitem__" or (name.endswith("_") and name[-2] != "_")
            for each in _tensors(args[0] if is_in_place else result):
                if each.layout == torch.strided and (is_in_place or not _tag(each, "memory")):
                    self._write(each, device)
        return result

    def _common_device(self, name, args, inputs):
        if name in ("__getitem__", "__setitem__") and _device_of(args[0]) != CPU:
            # The host's indices are allowed here, and are copied.
            for index in args[1] if isinstance(args[1], tuple) else args[1:2]:
                if isinstance(index, torch.Tensor):
                    if index.dtype == torch.bool or _device_of(index) == CPU:
                        self._wait("an index that is a mask, or on the host")
                elif hasattr(index, "__len__"):
                    self._wait("an index that is a list or an array")
            inputs = _tensors([args[0], args[2:]])
        devices = {_device_of(each) for each in inputs if each.dim() or _tag(each, "memory")}
        if len(devices) > 1:
            raise RuntimeError(f"{name} expected all tensors to be on the same device: {devices}")
        return devices.pop() if devices else CPU


def keeps_tags():
    """Whether this torch gives a storage the same Python object each time."""
    tensor = torch.zeros(1)
    tensor.untyped_storage().is_locked = True
    return bool(_tag(tensor, "is_locked"))
