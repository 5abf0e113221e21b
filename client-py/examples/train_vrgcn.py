"""Trains GraphSAGE with control variates (VR-GCN), and prints the test accuracy.

    train_vrgcn.py                    # starts a server for the synthetic demo graph
    train_vrgcn.py path/to/store      # starts a server for a store
    train_vrgcn.py grpc://host:8815   # uses a running server

The graph needs `x`, `y`, `train_mask` and `test_mask`. Each node draws one neighbour a layer, and
the server supplies the mean of all the others' history. With --checkpoint, a run goes on from its
last whole epoch: when it is started again, and when the server has lost the history.
"""

import argparse
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import Any

import hopfeed
import torch
from torch.nn.functional import cross_entropy

# The history's server has restarted, or is gone and another replica has to take over.
LOST = (hopfeed.LostTableError, hopfeed.UnavailableError, hopfeed.DeadlineError)


class SAGE(torch.nn.Module):
    def __init__(self, widths: list[int], dropout: float) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(2 * a, b) for a, b in pairwise(widths))
        self.dropout = torch.nn.Dropout(dropout)

    def forward(self, blocks: list[hopfeed.Block]) -> list[torch.Tensor]:
        """Each layer's output, for its block's destinations."""
        h, outputs = blocks[0].srcdata["x"].float(), []
        for layer, block in zip(self.layers, blocks, strict=True):
            # Dropout comes after the mean, since its noise would not cancel against the history.
            both = torch.cat([h[: block.num_dst_nodes()], hopfeed.estimate_mean(block, h)], dim=1)
            h = layer(self.dropout(both))
            h = h if block is blocks[-1] else h.relu()
            outputs.append(h)
        return outputs


class Training:
    def __init__(self, data: Any, tables: list[hopfeed.History], args: argparse.Namespace) -> None:
        widths = [data.num_features, *[args.hidden] * (len(args.fanout) - 1), data.num_classes]
        self.model = SAGE(widths, args.dropout).to(args.device)
        self.optimizer = torch.optim.Adam(
            self.model.parameters(), lr=args.learning_rate, weight_decay=args.weight_decay
        )
        self.tables = tables
        self.loader = hopfeed.BlockLoader(
            data,
            args.fanout,
            data.train_mask,
            batch_size=args.batch_size,
            shuffle=True,
            history=None if args.plain else ["x", *tables],
            staleness=args.staleness,
        )

    def epoch(self) -> float:
        """Returns the mean loss."""
        self.model.train()
        total = 0.0
        for _, _, blocks in self.loader:
            outputs = self.model(blocks)
            # A layer's output is the next one's history. It travels during the backward pass.
            for table, block, h in zip(self.tables, blocks, outputs, strict=False):
                table.write(block.dstdata["_ID"], h)
            loss = cross_entropy(outputs[-1], blocks[-1].dstdata["y"].view(-1).long())
            self.optimizer.zero_grad()
            torch.autograd.backward(loss)
            self.optimizer.step()
            total += loss.item()
        return total / len(self.loader)

    def _parts(self) -> list[Any]:
        return [self.model, self.optimizer, self.loader, *self.tables]

    def save(self, path: Path, epochs: int) -> None:
        partial = path.with_name(f"{path.name}.partial")
        states = [part.state_dict() for part in self._parts()]
        torch.save((epochs, torch.get_rng_state(), states), partial)
        partial.replace(path)

    def restore(self, path: Path) -> int:
        """Returns the epochs that are done."""
        epochs, generator, states = torch.load(path, map_location="cpu", weights_only=True)
        torch.set_rng_state(generator)
        for part, state in zip(self._parts(), states, strict=True):
            part.load_state_dict(state)
        return int(epochs)

    def train(self, epochs: int, checkpoint: Path | None) -> None:
        done = self.restore(checkpoint) if checkpoint and checkpoint.exists() else 0
        while done < epochs:
            try:
                loss = self.epoch()
                if checkpoint:
                    self.save(checkpoint, done + 1)
            except LOST:
                if not (checkpoint and checkpoint.exists()):
                    raise
                done = self.restore(checkpoint)
                print(f"the history was lost; going on after epoch {done}")
            else:
                done += 1
                print(f"epoch {done}: loss {loss:.6f}")


@torch.no_grad()
def accuracy(model: SAGE, data: Any, args: argparse.Namespace) -> float:
    """Over whole neighbourhoods."""
    model.eval()
    fanouts, correct = [-1] * len(args.fanout), 0
    loader = hopfeed.BlockLoader(data, fanouts, data.test_mask, batch_size=args.batch_size)
    for _, _, blocks in loader:
        predicted = model(blocks)[-1].argmax(dim=-1)
        correct += int((predicted == blocks[-1].dstdata["y"].view(-1)).sum())
    return correct / len(loader.dataset)


def run(data: Any, args: argparse.Namespace) -> float:
    """Returns the test accuracy."""
    torch.manual_seed(args.seed)
    data = data.to(args.device)
    with ExitStack() as stack:
        tables = [
            stack.enter_context(hopfeed.History(data, f"layer {layer}", args.hidden))
            for layer in range(1, 1 if args.plain else len(args.fanout))
        ]
        training = Training(data, tables, args)
        training.train(args.epochs, args.checkpoint)
    print(training.loader.stats)
    return accuracy(training.model, data, args)


def arguments() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("source", nargs="?", help="a URI or a store; by default the demo graph")
    parser.add_argument("--graph", help="its name, where the server holds several")
    parser.add_argument("--fanout", type=int, nargs="+", default=[1, 1], help="input layer first")
    parser.add_argument("--plain", action="store_true", help="sample without control variates")
    parser.add_argument("--staleness", type=int, help="in batches; 0 makes a run repeatable")
    parser.add_argument("--checkpoint", type=Path, help="a file to save to, and to go on from")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--hidden", type=int, default=64)
    parser.add_argument("--dropout", type=float, default=0.5)
    parser.add_argument("--learning-rate", type=float, default=0.01)
    parser.add_argument("--weight-decay", type=float, default=5e-4)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser


def main() -> None:
    args = arguments().parse_args()
    try:
        if args.source and "://" in args.source:
            data = hopfeed.connect(args.source, graph=args.graph, format="torch")
        else:
            data = hopfeed.serve(args.source, demo=args.source is None, format="torch")
        with data:
            print(f"test accuracy: {run(data, args):.3f}")
    except hopfeed.Error as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()
