"""The trainer of `outliers.py`. It takes a task as JSON, and prints its result as JSON."""

import json
import math
import os
import sys
import time
from contextlib import redirect_stdout, suppress
from typing import Any

import hopfeed
import hopfeed.pygod
import pygod
import torch
from processes import memory_bytes
from torch_geometric.data import Data

SETTINGS = {"batch_size": 512, "num_neigh": [5, 3], "num_layers": 2}


def aucs(data: Any, package: str, seeds: int) -> list[float]:
    label, results = data.y[:], []
    detectors = hopfeed.pygod if package == "hopfeed" else pygod.detector
    graph = data if package == "hopfeed" else Data(data.x[:], data.edge_index[:])
    for seed in range(seeds):
        torch.manual_seed(seed)
        detector = detectors.DOMINANT(epoch=10, **SETTINGS).fit(graph)
        results.append(pygod.metric.eval_roc_auc(label, detector.decision_score_))
    return results


class OutOfTime(Exception):
    pass


class Watched(hopfeed.pygod.DOMINANT):
    """Notes the peak of memory before each batch, to show whether it goes on rising."""

    peaks: list[int]
    deadline: float

    def forward_model(self, data: Any) -> Any:
        if self.peaks and time.perf_counter() > self.deadline:
            raise OutOfTime
        self.peaks.append(memory_bytes(os.getpid(), "VmHWM"))
        return super().forward_model(data)


def cost(data: Any, epochs: int, seconds: int | None) -> dict[str, float]:
    torch.manual_seed(0)
    detector = Watched(epoch=epochs, verbose=1, **SETTINGS)
    imported = memory_bytes(os.getpid(), "VmRSS")
    started, cpu_before = time.perf_counter(), time.process_time()
    detector.peaks, detector.deadline = [], started + (seconds or math.inf)
    with redirect_stdout(sys.stderr), suppress(OutOfTime):
        detector.fit(data)
    return {
        "nodes": data.num_nodes,
        "batches": len(detector.peaks),
        "batches_in_an_epoch": math.ceil(data.num_nodes / detector.batch_size),
        "seconds": time.perf_counter() - started,
        "trainer_cpu_seconds": time.process_time() - cpu_before,
        "imported_bytes": imported,
        "halfway_peak_bytes": detector.peaks[len(detector.peaks) // 2],
        "peak_bytes": memory_bytes(os.getpid(), "VmHWM"),
    }


def main() -> None:
    task = json.loads(sys.argv[1])
    measure = aucs if task.pop("kind") == "aucs" else cost
    with hopfeed.connect(task.pop("uri")) as data:
        print(json.dumps(measure(data, **task)))


if __name__ == "__main__":
    main()
