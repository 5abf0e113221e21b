"""Many clients against two replicas while faults are injected. See `docs/sizing.md`."""

import argparse
import statistics
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import pairwise
from pathlib import Path

from options import positive, save, shaped_store
from processes import BINARY, loopback_certificate
from report import number, table
from soak_faults import Faults
from soak_processes import BATCHES, Bench, Replica, Report, replicas

HEALTH_TARGET_MS = 100
RATE_TARGET = 0.8
# Memory counts as flat if the last third of the run is within this of the first.
FLAT_GROWTH = 1.1


def quiet_run(args: argparse.Namespace, servers: list[Replica], *flags: str) -> Report:
    def run(uris: list[str], clients: int, seconds: float) -> Report:
        with closing(Bench(args, uris, clients, seconds, *flags)) as bench:
            return bench.report()

    # Every batch from each replica: its pages get mapped, and every digest is known.
    warm_ups = [run([server.uri], BATCHES, 0.001) for server in servers]
    before = sum(server.cpu_ms() for server in servers)
    report = run([server.uri for server in servers], 2, args.quiet_seconds)
    cpu_ms = (sum(server.cpu_ms() for server in servers) - before) / report["batches"]
    return report | {"server_cpu_ms": cpu_ms, "others": warm_ups}


def tls_run(args: argparse.Namespace, store: Path) -> Report:
    with loopback_certificate() as (certificate, flags), replicas(args, store, *flags) as servers:
        return quiet_run(args, servers, f"--tls-ca={certificate}")


def faulty_run(args: argparse.Namespace, servers: list[Replica], batch_bytes: int) -> Report:
    seconds, faults = 60 * args.minutes, Faults(args, servers, batch_bytes)
    deadline, heap_mb = time.monotonic() + seconds, []
    with (
        closing(Bench(args, [server.uri for server in servers], args.clients, seconds)) as bench,
        ThreadPoolExecutor() as threads,
    ):
        injecting = threads.submit(faults.inject_until, deadline)
        while time.monotonic() < deadline and bench.process.poll() is None:
            time.sleep(min(1, seconds / 100))
            heap_mb.append([0.0, 0.0])
            # The second replica may be gone just now.
            with suppress(OSError):
                for index, server in enumerate(servers):
                    heap_mb[-1][index] = server.heap_mb()
        report = bench.report()
        injecting.result()
    return report | {"faults": faults.counts, "heap_mb": heap_mb, "others": faults.bad_clients}


def measure(args: argparse.Namespace) -> dict[str, Report]:
    store = shaped_store(args)
    with replicas(args, store) as servers:
        runs = {"quiet": quiet_run(args, servers), "tls": tls_run(args, store)}
        runs["faults"] = faulty_run(args, servers, int(runs["quiet"]["per_batch"]["bytes"]))
        runs["after"] = quiet_run(args, servers)
    return runs


def wrong_batches(run: Report, digests: dict[str, str]) -> int:
    """`hopfeed bench` has compared each batch with its first, so only the firsts are left."""
    return sum(
        each["wrong"] + sum(digests[batch] != digest for batch, digest in each["digests"].items())
        for each in (run, *run["others"])
    )


def medians(values: list[float], parts: int) -> list[float]:
    cuts = [len(values) * part // parts for part in range(parts + 1)]
    return [statistics.median(values[a:b] or [0]) for a, b in pairwise(cuts)]


def listed(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in sorted(counts.items())) or "none"


def tables(runs: dict[str, Report]) -> tuple[str, bool]:
    """Also returns whether every batch arrived, and was right."""
    quiet, tls, faults, after = (runs[name] for name in ("quiet", "tls", "faults", "after"))
    everything = [each for run in runs.values() for each in (run, *run["others"])]
    wrong = sum(wrong_batches(run, quiet["others"][0]["digests"]) for run in runs.values())
    errors = [each["error"] for each in everything if each["error"]]
    labels = [
        "2 clients",
        "2 clients, TLS",
        f"{faults['clients']} clients, faults",
        "2 clients again",
    ]
    rates = [
        [
            label,
            number(run["batches_per_second"]),
            number(run["bytes_per_second"] / 1e6),
            f"{run['batches_per_second'] / quiet['batches_per_second']:.2f}x",
            "{p50:g}, {p99:g}".format(**run["latency_ms"]),
            number(run["server_cpu_ms"]) if "server_cpu_ms" in run else "",
            number(run["per_batch"]["client_cpu_ms"]),
            listed(run["retries"]),
        ]
        for label, run in zip(labels, (quiet, tls, faults, after), strict=True)
    ]

    steady, failing = ([sample[index] for sample in faults["heap_mb"]] for index in (0, 1))
    first, _, last = medians(steady, 3)
    health = faults["servers"][0]
    p99, unanswered = health["health_ms"]["p99"], health["unanswered"]
    # The machine's speed drifts, so the rate is set against both runs of 2 clients.
    share = 2 * faults["batches_per_second"]
    share /= quiet["batches_per_second"] + after["batches_per_second"]
    checks = [
        (
            "wrong batches",
            f"{wrong} of {sum(each['batches'] for each in everything)}",
            "0",
            not wrong,
        ),
        ("failed runs", "; ".join(errors) or "0", "0", not errors),
        (
            "steady replica's anonymous memory, last third against first",
            f"{last / first:.2f}x",
            f"at most {FLAT_GROWTH}x",
            last <= FLAT_GROWTH * first,
        ),
        (
            "its health checks, 99th percentile",
            f"{p99:g} ms; {unanswered} of {health['health_checks']} unanswered",
            f"at most {HEALTH_TARGET_MS} ms",
            p99 <= HEALTH_TARGET_MS and not unanswered,
        ),
        (
            "rate against 2 clients",
            f"{share:.2f}x",
            f"at least {RATE_TARGET}x",
            share >= RATE_TARGET,
        ),
    ]
    memory = [
        [name, *(f"{mb:.0f}" for mb in [*medians(samples, 10), max(samples)])]
        for name, samples in (("steady", steady), ("failing", failing))
    ]
    bad_retries = sum((Counter(each["retries"]) for each in faults["others"]), Counter[str]())
    speeds = ["run", "batches a second", "MB a second", "against the first", "p50, p99 ms"]
    parts = [
        table([*speeds, "server CPU ms", "client CPU ms", "retries"], rates),
        table(
            ["check", "result", "target", "met"],
            [[*row, "yes" if met else "**no**"] for *row, met in checks],
        ),
        table(["anonymous MB by tenth of the run", *map(str, range(1, 11)), "peak"], memory),
        f"Faults: {listed(faults['faults'])}. "
        f"Retries of the cut and stalled clients: {listed(bad_retries)}.",
    ]
    return "\n\n".join(parts), not wrong and not errors


def above_zero(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError("must be above 0")
    return float(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder for graphs and stores")
    parser.add_argument("--hopfeed", type=Path, default=BINARY, help="the server's binary")
    parser.add_argument("--shape", choices=["products", "arxiv"], default="products")
    parser.add_argument("--clients", type=positive, default=64)
    parser.add_argument("--minutes", type=above_zero, default=10, help="of the run with faults")
    parser.add_argument("--quiet-seconds", type=above_zero, default=15, help="of each other run")
    parser.add_argument("--fault-seconds", type=above_zero, default=8, help="of a fault or a pause")
    parser.add_argument("--seed", type=int, default=0, help="of the faults")
    args = parser.parse_args()
    runs = measure(args)
    save(args, "soak", runs)
    text, is_right = tables(runs)
    print(text)
    sys.exit(0 if is_right else 1)


if __name__ == "__main__":
    main()
