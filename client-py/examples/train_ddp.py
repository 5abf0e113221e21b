"""Trains GraphSAGE with DistributedDataParallel, and prints the test accuracy.

    torchrun --standalone --nproc-per-node 2 train_ddp.py    # the synthetic demo graph
    torchrun --standalone --nproc-per-node 2 train_ddp.py path/to/store
    torchrun --standalone --nproc-per-node 2 train_ddp.py grpc://host:8815

The graph needs `x`, `y`, `train_mask` and `test_mask`. Without a URI, each rank starts a server.
"""

import argparse
import os
from typing import Any

import hopfeed
import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch_geometric.nn import GraphSAGE


def seed_outputs(model: torch.nn.Module, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """The predictions and labels of the seeds."""
    logits = model(batch.x.float(), batch.edge_index)[: batch.batch_size]
    return logits, batch.y[: batch.batch_size].view(-1).long()


def sum_over_ranks(*values: float) -> list[float]:
    totals = torch.tensor(values, dtype=torch.float64)
    dist.all_reduce(totals)
    return totals.tolist()


def report(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def train(model: torch.nn.Module, loader: Any, epochs: int, learning_rate: float) -> None:
    shared = DistributedDataParallel(model)
    optimizer = torch.optim.Adam(shared.parameters(), lr=learning_rate)
    for epoch in range(epochs):
        total, seeds = 0.0, 0
        for batch in loader:
            optimizer.zero_grad()
            logits, labels = seed_outputs(shared, batch)
            loss = cross_entropy(logits, labels)
            torch.autograd.backward(loss)
            optimizer.step()
            total, seeds = total + loss.item() * len(labels), seeds + len(labels)
        total, count = sum_over_ranks(total, seeds)
        report(f"epoch {epoch + 1}: loss {total / count:.3f} over {count:.0f} seeds")


def evaluate(model: torch.nn.Module, loader: Any) -> None:
    model.eval()
    with torch.no_grad():
        outputs = (seed_outputs(model, batch) for batch in loader)
        hits = torch.cat([logits.argmax(dim=-1) == labels for logits, labels in outputs])
    correct, count = sum_over_ranks(int(hits.sum()), len(hits))
    report(f"test accuracy: {correct / count:.3f} over {count:.0f} seeds")


def run(data: Any, args: argparse.Namespace) -> None:
    rank, world_size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(args.seed + rank)
    options = {"batch_size": args.batch_size, "seed": args.seed, "device": args.device}
    options |= {"rank": rank, "world_size": world_size}
    loader = hopfeed.NeighborLoader(data, args.fanout, data.train_mask, shuffle=True, **options)
    test_loader = hopfeed.NeighborLoader(data, args.fanout, data.test_mask, pad=False, **options)
    model = GraphSAGE(data.num_features, args.hidden, len(args.fanout), data.num_classes).to(
        args.device
    )
    train(model, loader, args.epochs, args.learning_rate)
    evaluate(model, test_loader)


def arguments() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("source", nargs="?", help="a URI or a store; by default the demo graph")
    parser.add_argument("--graph", help="its name, where the server holds several")
    parser.add_argument("--fanout", type=int, nargs="+", default=[10, 10])
    parser.add_argument("--batch-size", type=int, default=64, help="for each rank")
    parser.add_argument("--hidden", type=int, default=64)
    parser.add_argument("--learning-rate", type=float, default=0.01)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    return parser


def main() -> None:
    args = arguments().parse_args()
    if "RANK" not in os.environ:
        raise SystemExit("error: start this script with torchrun; see --help")
    if args.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    # Only the gradients are on the GPU, and the metrics are summed on the host.
    dist.init_process_group("cpu:gloo,cuda:nccl" if args.device == "cuda" else "gloo")
    try:
        if args.source and "://" in args.source:
            data = hopfeed.connect(args.source, graph=args.graph)
        else:
            data = hopfeed.serve(args.source, demo=args.source is None)
        with data:
            run(data, args)
    except hopfeed.Error as error:
        raise SystemExit(f"error: {error}") from None
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
