"""Trains a DGL GraphSAGE model on blocks from a hopfeed server, and prints the test accuracy.

    train_dgl_sage.py                    # starts a server for the synthetic demo graph
    train_dgl_sage.py path/to/store      # starts a server for a store
    train_dgl_sage.py grpc://host:8815   # uses a running server

The graph needs `x`, `y`, `train_mask` and `test_mask`; `hopfeed.build` makes the first two of DGL's
`feat` and `label`. Only `data` and the loaders differ from a plain DGL script.
"""

import argparse
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import hopfeed
import torch
from dgl.nn import SAGEConv
from torch.nn.functional import cross_entropy
from tqdm import tqdm


class Sage(torch.nn.Module):
    def __init__(self, widths: list[int], dropout: float) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList(SAGEConv(*pair, "mean") for pair in pairwise(widths))
        self.dropout = torch.nn.Dropout(dropout)

    def forward(self, blocks: list[Any], h: torch.Tensor) -> torch.Tensor:
        for depth, (layer, block) in enumerate(zip(self.layers, blocks, strict=True)):
            h = layer(block, self.dropout(h.relu()) if depth else h)
        return h


def seed_outputs(model: Sage, blocks: list[Any]) -> tuple[torch.Tensor, torch.Tensor]:
    """The predictions and labels of the seeds, which are the last block's destinations."""
    logits = model(blocks, blocks[0].srcdata["feat"].float())
    return logits, blocks[-1].dstdata["label"].view(-1).long()


def train(model: Sage, loader: Any, epochs: int, learning_rate: float) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=learning_rate)
    model.train()
    with tqdm(total=epochs * len(loader), unit="batch") as progress:
        for epoch in range(1, epochs + 1):
            for _input_nodes, _output_nodes, blocks in loader:
                optimizer.zero_grad()
                loss = cross_entropy(*seed_outputs(model, blocks))
                torch.autograd.backward(loss)
                optimizer.step()
                progress.set_postfix(epoch=epoch, loss=f"{loss.item():.3f}", refresh=False)
                progress.update()


def accuracy(model: Sage, loader: Iterable[Any]) -> float:
    model.eval()
    correct = total = 0
    with torch.no_grad():
        for _input_nodes, output_nodes, blocks in loader:
            logits, labels = seed_outputs(model, blocks)
            correct += int((logits.argmax(dim=-1) == labels).sum())
            total += len(output_nodes)
    return correct / total


def run(data: Any, args: argparse.Namespace) -> tuple[float, Any]:
    """Returns the test accuracy and the training loader."""
    torch.manual_seed(args.seed)
    options: dict[str, Any] = {
        "format": "dgl",
        "batch_size": args.batch_size,
        "device": args.device,
        "method": args.method,
        "prefetch_node_feats": ["feat"],
        "prefetch_labels": ["label"],
    }
    train_loader = hopfeed.BlockLoader(data, args.fanout, data.train_mask, shuffle=True, **options)
    test_loader = hopfeed.BlockLoader(data, args.fanout, data.test_mask, **options)
    widths = [data.num_features, *[args.hidden] * (len(args.fanout) - 1), data.num_classes]
    model = Sage(widths, args.dropout).to(args.device)
    train(model, train_loader, args.epochs, args.learning_rate)
    return accuracy(model, test_loader), train_loader


def arguments() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("source", nargs="?", help="a URI or a store; by default the demo graph")
    parser.add_argument("--graph", help="its name, where the server holds several")
    parser.add_argument("--fanout", type=int, nargs="+", default=[10, 10], help="input layer first")
    parser.add_argument("--method", choices=["neighbor", "labor"], default="neighbor")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--hidden", type=int, default=64)
    parser.add_argument("--dropout", type=float, default=0.5)
    parser.add_argument("--learning-rate", type=float, default=0.01)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser


def main() -> None:
    args = arguments().parse_args()
    try:
        if args.source and "://" in args.source:
            data = hopfeed.connect(args.source, graph=args.graph)
        else:
            data = hopfeed.serve(args.source, demo=args.source is None)
        with data:
            test_accuracy, loader = run(data, args)
    except hopfeed.Error as error:
        raise SystemExit(f"error: {error}") from None
    print(loader.stats)
    print(f"test accuracy: {test_accuracy:.3f}")


if __name__ == "__main__":
    main()
