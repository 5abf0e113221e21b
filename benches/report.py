"""Turns the benchmark's results into the tables and the chart of the docs."""

from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

LABELS = {"hopfeed": "hopfeed", "pyg": "PyG", "dgl": "DGL", "graphbolt": "GraphBolt"}
PEERS = list(LABELS)[1:]
OURS = {"hopfeed": "hopfeed over Flight", "open": "hopfeed.open"}


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def tables(results: dict[str, Any]) -> str:
    finished, inside, footprints = [], [], []
    for shape, result in results.items():
        for batch_size, race in result["races"].items():
            ms, workload = race["ms"], f"{shape}-shaped, {batch_size}"
            peers = [
                "{} ({workers}w {threads}t)".format(number(ms[name]), **race["settings"][name])
                for name in PEERS
            ]
            fastest = min(ms[name] for name in PEERS)
            ours = [f"{number(ms[name])} (**{fastest / ms[name]:.1f}x**)" for name in OURS]
            finished.append([workload, *ours, *peers, f"{ms['hopfeed'] / ms['tls']:.2f}x"])
            cells = [workload]
            for fast, slow in (("hopfeed_sampler", "pyg_sampler"), ("two_threads", "one_thread")):
                cells += [number(ms[slow]), number(ms[fast]), f"**{ms[slow] / ms[fast]:.1f}x**"]
            inside.append(cells)
        footprints.append(
            [
                f"{shape}-shaped",
                "{start_seconds:.2f} s (PyG {pyg_start_seconds:.1f} s)".format(
                    **result["footprint"]
                ),
                "{server_heap_mb:.0f} MB".format(**result["footprint"]),
                "{trainer_mb:.0f} MB (PyG {pyg_mb:.0f} MB)".format(**result["footprint"]),
            ]
        )
    peer_labels = {name: LABELS[name] for name in PEERS}
    samplers = ["PyG's sampler", "our sampler", "ratio"]
    threads = ["sample and gather, 1 thread", "2 threads", "ratio"]
    memory = ["start to first batch", "server heap, 4 trainers", "trainer above its imports"]
    return "\n\n".join(
        [
            table(["graph, batch", *(OURS | peer_labels).values(), "rate with TLS"], finished),
            table(["graph, batch", *samplers, *threads], inside),
            table(["graph", *memory], footprints),
        ]
    )


def modes_table(results: list[dict[str, Any]]) -> str:
    def cell(figures: dict[str, Any] | None) -> str:
        if not figures:
            return ""
        sizes = f"{figures['nodes'] / 1e3:.0f}k, {figures['edges'] / 1e3:.0f}k"
        return f"{number(figures['sample_ms'])} ({sizes})"

    rows = [
        [
            result["mode"],
            result["layout"].lower(),
            *(cell(result["figures"].get(name)) for name in LABELS),
            f"**{result['ratio']:.1f}x**" if result["ratio"] else "",
            f"{result['figures']['hopfeed']['prepare_ms']:.0f}",
        ]
        for result in results
    ]
    header = ["mode", "layout", *LABELS.values(), "against the fastest", "our indexes, once"]
    return table(header, rows)


def draw_chart(shape: str, ms: dict[str, float], cores: int, path: Path) -> None:
    panels = {
        "Finished batches a second": {label: ms[name] for name, label in (LABELS | OURS).items()},
        "Sampling alone, one thread": {"hopfeed": ms["hopfeed_sampler"], "PyG": ms["pyg_sampler"]},
    }
    figure = Figure(figsize=(8, 2.6), layout="constrained")
    for axes, (title, times) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        rates = {label: 1e3 / times[label] for label in sorted(times, key=times.__getitem__)}
        colours = ["#d9531e" if "hopfeed" in label else "#9aa5b1" for label in rates]
        bars = axes.barh(list(rates), list(rates.values()), color=colours, height=0.65)
        axes.bar_label(bars, fmt="%.1f", padding=3)
        axes.set_title(title, loc="left", fontsize=11)
        axes.set(xticks=[], xmargin=0.12, ylim=(len(PEERS) + len(OURS) - 0.5, -0.5))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    workload = f"synthetic {shape}-shaped graph, fan-out 15/10/5, batch 1024, {cores} shared cores"
    figure.supxlabel(workload, fontsize=9, color="#52606d")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "hopfeed"}):
        figure.savefig(path, metadata={"Date": None})
