"""Trains an R-GCN on several ranks to find fraud, from what was known when each payment was made.

    torchrun --standalone --nproc-per-node 2 train_fraud.py grpc://host:8815

The server holds the graph of `make_payments.py`. docs/fraud.md has all the commands.
"""

import argparse
import os
from pathlib import Path
from typing import Any

import hopfeed
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Linear, ModuleDict, ModuleList
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.nn.parallel import DistributedDataParallel
from torch_geometric.nn import SAGEConv

PAYMENT, TIME = "payment", "paid_at"
# A minute, an hour and a day, in the nanoseconds of a stored timestamp.
TIME_SCALES = (60e9, 3600e9, 86_400e9)
# Starting near the share of fraud saves the steps that would only learn that it is rare.
FIRST_LOGIT = -3.5
# Each seed gets a subgraph of its own, with the latest payments up to its time.
SAMPLING: dict[str, Any] = {
    "time_attr": TIME,
    "temporal_strategy": "last",
    "node_columns": ["x", "y", TIME],
    "edge_ids": False,
}


def recency(payments: Any) -> Tensor:
    """On each time scale: 1 for a payment at its seed's time, and less the older it is."""
    # `batch` is the row of each payment's seed.
    ages = (payments[TIME][payments.batch] - payments[TIME]).float()
    return torch.stack([torch.exp(-ages / scale) for scale in TIME_SCALES], dim=1)


class Relations(torch.nn.Module):
    """Each relation has its own weights, and a node adds up the mean message of each."""

    def __init__(self, edge_types: list[Any], width: int) -> None:
        super().__init__()
        self.edge_types = edge_types
        self.convs = ModuleList(SAGEConv(width, width) for _ in edge_types)

    def forward(self, rows: dict[str, Tensor], batch: Any) -> dict[str, Tensor]:
        sums: dict[str, Any] = {}
        for (source, name, target), conv in zip(self.edge_types, self.convs, strict=True):
            messages = conv((rows[source], rows[target]), batch[source, name, target].edge_index)
            sums[target] = sums.get(target, 0) + messages
        return {key: x.relu() for key, x in sums.items()}


class RGCN(torch.nn.Module):
    def __init__(self, data: Any, hidden: int, depth: int) -> None:
        super().__init__()
        widths = {key: data[key].num_features for key in data.node_types}
        widths[PAYMENT] += len(TIME_SCALES)
        self.inputs = ModuleDict({key: Linear(width, hidden) for key, width in widths.items()})
        # DistributedDataParallel wants every weight used, and only payments are scored.
        last = [key for key in data.edge_types if key[2] == PAYMENT]
        self.layers = ModuleList(
            Relations(edge_types, hidden) for edge_types in [data.edge_types] * (depth - 1) + [last]
        )
        self.output = Linear(hidden, 1)
        torch.nn.init.constant_(self.output.bias, FIRST_LOGIT)

    def forward(self, batch: Any) -> Tensor:
        """The logits of the seeds, which are the first payments. No label is an input."""
        payments = batch[PAYMENT]
        rows = batch.x_dict | {PAYMENT: torch.cat([payments.x, recency(payments)], dim=1)}
        rows = {key: self.inputs[key](x).relu() for key, x in rows.items()}
        for layer in self.layers:
            rows = layer(rows, batch)
        logits: Tensor = self.output(rows[PAYMENT][: payments.batch_size])
        return logits.view(-1)


def seed_labels(batch: Any) -> Any:
    return batch[PAYMENT].y[: batch[PAYMENT].batch_size].float()


def make_loader(data: Any, period: str, args: argparse.Namespace) -> hopfeed.NeighborLoader:
    return hopfeed.NeighborLoader(
        data,
        args.fanout,
        (PAYMENT, data[PAYMENT][f"{period}_mask"]),
        **SAMPLING,
        batch_size=args.batch_size,
        shuffle=period == "train",
        # Training needs batches on all ranks at every step, and a metric needs each seed once.
        pad=period == "train",
        rank=dist.get_rank(),
        world_size=dist.get_world_size(),
        seed=args.seed,
    )


def train_epoch(shared: torch.nn.Module, optimizer: Any, loader: Any) -> float:
    """Returns the mean loss over all ranks."""
    totals = torch.zeros(2, dtype=torch.float64)
    for batch in loader:
        is_real = ~batch[PAYMENT].padding
        logits, labels = shared(batch)[is_real], seed_labels(batch)[is_real]
        # A mean would be NaN where a rank's last batch is all padding.
        loss = binary_cross_entropy_with_logits(logits, labels, reduction="sum")
        optimizer.zero_grad()
        torch.autograd.backward(loss / len(is_real))
        optimizer.step()
        totals += torch.tensor([loss.item(), len(labels)])
    dist.all_reduce(totals)
    return float(totals[0] / totals[1])


def average_precision(scores: Tensor, labels: Tensor) -> float:
    """The mean, over the frauds, of the share of fraud among all that score at least as high."""
    of_frauds = scores[labels > 0].sort().values
    frauds_above = len(of_frauds) - torch.searchsorted(of_frauds, of_frauds)
    all_above = len(scores) - torch.searchsorted(scores.sort().values, of_frauds)
    return float((frauds_above / all_above).mean())


def evaluate(model: torch.nn.Module, loader: Any) -> str:
    """A ranking cannot be averaged over ranks, so they share their scores."""
    loader.set_epoch(0)
    with torch.no_grad():
        own = [torch.stack([model(batch), seed_labels(batch)]).cpu() for batch in loader]
    shares: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(shares, torch.cat(own, dim=1))
    scores, labels = torch.cat(shares, dim=1)
    precision, chance = average_precision(scores, labels), labels.mean()
    return f"average precision {precision:.3f} over {len(labels)} payments (chance {chance:.3f})"


def report(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def save(parts: dict[str, Any], args: argparse.Namespace) -> None:
    """A job that is killed meanwhile keeps its last checkpoint."""
    partial = args.checkpoint.with_name(f"{args.checkpoint.name}.partial")
    states = {name: part.state_dict() for name, part in parts.items()}
    torch.save(states | {"fanout": args.fanout, "hidden": args.hidden}, partial)
    partial.replace(args.checkpoint)


def restore(parts: dict[str, Any], args: argparse.Namespace) -> int:
    """Returns the next epoch."""
    saved = torch.load(args.checkpoint, map_location="cpu", weights_only=True)
    for name, part in parts.items():
        # A loader's state holds for one version of the graph, and is refused for any other.
        if not (name == "loader" and args.new_data):
            part.load_state_dict(saved[name])
    # Several ranks stay at the end of their epoch, but a single one is at the next one's start.
    return int(saved["loader"]["epoch"] + (saved["loader"]["batch"] > 0))


def run(data: Any, args: argparse.Namespace) -> torch.nn.Module:
    torch.manual_seed(args.seed)
    data = data.to(args.device)
    train, val, test = (make_loader(data, period, args) for period in ("train", "val", "test"))
    model = RGCN(data, args.hidden, len(args.fanout)).to(args.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=args.learning_rate)
    parts = {"model": model, "optimizer": optimizer, "loader": train}
    first = restore(parts, args) if args.checkpoint and args.checkpoint.exists() else 0
    shared = DistributedDataParallel(model)
    for epoch in range(first, args.epochs):
        train.set_epoch(epoch)
        loss = train_epoch(shared, optimizer, train)
        if args.checkpoint and dist.get_rank() == 0:
            save(parts, args)
        report(f"epoch {epoch + 1}: loss {loss:.4f}, validation {evaluate(model, val)}")
    report(f"test: {evaluate(model, test)}")
    return model


def arguments() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("uri", help="the server's")
    parser.add_argument("--graph", help="its name, where the server holds several")
    parser.add_argument("--version", type=int, help="the graph's; by default the newest")
    parser.add_argument("--checkpoint", type=Path, help="written each epoch, and resumed from")
    parser.add_argument("--new-data", action="store_true", help="resumes on a later version")
    parser.add_argument("--fanout", type=int, nargs="+", default=[1, 5], help="for each relation")
    parser.add_argument("--batch-size", type=int, default=256, help="for each rank")
    parser.add_argument("--hidden", type=int, default=32)
    parser.add_argument("--learning-rate", type=float, default=0.01)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    return parser


def main() -> None:
    args = arguments().parse_args()
    if "RANK" not in os.environ:
        raise SystemExit("error: start this script with torchrun; see --help")
    if len(args.fanout) < 2:
        raise SystemExit("error: --fanout needs two hops, to get from a payment to earlier ones")
    if args.new_data and not (args.checkpoint and args.checkpoint.exists()):
        raise SystemExit("error: --new-data needs the --checkpoint of an earlier run")
    if args.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    # Only the gradients are on the GPU, and the metrics are summed on the host.
    dist.init_process_group("cpu:gloo,cuda:nccl" if args.device == "cuda" else "gloo")
    try:
        with hopfeed.connect(args.uri, graph=args.graph, version=args.version) as data:
            run(data, args)
    except hopfeed.Error as error:
        raise SystemExit(f"error: {error}") from None
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
