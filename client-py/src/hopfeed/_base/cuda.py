"""All that is about CUDA alone. It has not been run on a GPU.

The trainer's thread starts the next batch's copies and kernels on a side stream, which runs them
beside the step. Three things keep memory from being reused too early:

- Copies read torch's own pinned tensors or views of them, whose allocator knows when they end.
- The trainer's stream waits for the event that ends its batch's work.
- The batch's tensors are recorded on the trainer's stream. They were allocated on the side stream,
  which could otherwise take their memory for a later batch while a step still reads it.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any


def is_cuda(device: Any) -> bool:
    return device is not None and device.type == "cuda"


def has_cuda() -> bool:
    import torch

    return torch.cuda.is_available()


def count_gpus() -> int:
    import torch

    return torch.cuda.device_count()


def pinned(value: Any) -> Any:
    """A dense tensor of the host in pinned memory, if it is not there yet. Others stay the same."""
    import torch

    is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
    if not (is_dense and value.is_cpu) or value.is_nested or not value.numel():
        return value
    return value if value.is_pinned() else value.contiguous().pin_memory()


def pin_values(*groups: dict[str, Any]) -> None:
    for group in groups:
        group.update({name: pinned(value) for name, value in group.items()})


def pinned_bytes(size: int) -> Any:
    import torch

    # torch rounds a pinned block up to a power of two, so the rest may as well be used.
    rounded = 1 << (size - 1).bit_length()
    return torch.empty(rounded, dtype=torch.uint8, device="cpu", pin_memory=True)


def free_on_gpu(device: Any) -> int:
    import torch

    # What torch's allocator has in reserve is left to the model, whose steps have needed it.
    return int(torch.cuda.mem_get_info(device)[0])


@cache
def _side_stream(device: Any) -> Any:
    """One for all loaders, since torch keeps freed memory apart for each stream."""
    import torch

    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


@contextmanager
def on_side_stream(device: Any, events: dict[Any, Any]) -> Iterator[None]:
    """Notes the event that ends the work in `events`. It does nothing for other devices."""
    if not is_cuda(device):
        yield
        return
    import torch

    stream = _side_stream(device)
    # Entered from another device, the stream would make a context on that one.
    with torch.cuda.device(device), torch.cuda.stream(stream):
        yield
        events[device] = stream.record_event()


def hand_over(events: dict[Any, Any], values: Iterable[Any]) -> None:
    """To the calling thread's current streams. `events` are from `on_side_stream`."""
    import torch

    streams = {device: torch.cuda.current_stream(device) for device in events}
    for device, event in events.items():
        streams[device].wait_event(event)
    for value in values:
        if value.device in streams:
            value.record_stream(streams[value.device])
