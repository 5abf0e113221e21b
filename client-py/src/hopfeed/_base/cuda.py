"""All that is about CUDA alone. It has not been run on a GPU.

A call's thread copies its batch up and assembles it on a side stream, while the trainer's stream
runs the step before. Three things keep memory from being reused too early:

- A pinned buffer is let go only after `synchronize`, so no copy still reads it.
- The trainer's stream waits for the event that ends its batch's work.
- The batch's tensors are recorded on the trainer's stream. They were allocated on the side stream,
  which could otherwise take their memory for a later batch while a step still reads it.
"""

from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .formats import is_tensor


def is_cuda(device: Any) -> bool:
    return device is not None and device.type == "cuda"


def pinned_bytes(size: int) -> NDArray[np.uint8]:
    import torch

    # torch rounds a pinned block up to a power of two, so the rest may as well be used.
    rounded = 1 << (size - 1).bit_length()
    return torch.empty(rounded, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()


def free_on_gpu(device: Any) -> int:
    import torch

    # What torch's allocator has in reserve is left to the model, whose steps have needed it.
    return int(torch.cuda.mem_get_info(device)[0])


@cache
def _side_stream(device: Any) -> Any:
    """One for all loaders, since torch keeps freed memory apart for each stream."""
    import torch

    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


class SideStreams:
    """Of those of the devices that are GPUs. With none, it does nothing."""

    def __init__(self, devices: Iterable[Any]) -> None:
        self._streams = {device: _side_stream(device) for device in devices if is_cuda(device)}

    def enter(self) -> None:
        """For the rest of this thread's life.

        `torch.cuda.stream` would go back to the thread's first device, and make a context on GPU 0.
        """
        for device, stream in self._streams.items():
            import torch

            torch.cuda.set_device(device)
            torch.cuda.set_stream(stream)

    def record(self) -> dict[Any, Any]:
        """By device, an event at the end of the work so far."""
        events = {}
        for device, stream in self._streams.items():
            import torch

            # A thread that waits for a blocking event sleeps, where it would otherwise spin.
            events[device] = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
            events[device].record(stream)
        return events

    def synchronize(self) -> None:
        for event in self.record().values():
            event.synchronize()


def hand_over(events: dict[Any, Any], values: Iterable[Any]) -> None:
    """To the calling thread's current streams. `events` are from `SideStreams.record`."""
    if not events:
        return
    import torch

    streams = {device: torch.cuda.current_stream(device) for device in events}
    for device, event in events.items():
        streams[device].wait_event(event)
    for value in values:
        if is_tensor(value) and value.device in streams:
            value.record_stream(streams[value.device])
