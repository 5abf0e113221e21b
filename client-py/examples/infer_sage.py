"""Trains PyG's GraphSAGE on sampled batches, and then infers every node exactly.

    infer_sage.py                              # starts a server for the synthetic demo graph
    infer_sage.py path/to/store --out y.parquet
    infer_sage.py grpc://host:8815

The graph needs `x`, `y`, `train_mask` and `test_mask`.
"""

import argparse
from typing import Any

import hopfeed
import torch
from torch.nn.functional import cross_entropy
from torch_geometric.nn import GraphSAGE


def trained_model(data: Any, args: argparse.Namespace) -> Any:
    sizes = (data.num_features, args.hidden, len(args.fanout), data.num_classes)
    model = GraphSAGE(*sizes, dropout=0.5).to(args.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    loader = hopfeed.NeighborLoader(
        data, args.fanout, data.train_mask, batch_size=64, shuffle=True, device=args.device
    )
    for _ in range(args.epochs):
        for batch in loader:
            optimizer.zero_grad()
            logits = model(batch.x.float(), batch.edge_index)[: batch.batch_size]
            labels = batch.y[: batch.batch_size].view(-1).long()
            torch.autograd.backward(cross_entropy(logits, labels))
            optimizer.step()
    return model


def classes(logits: torch.Tensor) -> torch.Tensor:
    return logits.argmax(dim=-1)


def run(data: Any, args: argparse.Namespace) -> None:
    torch.manual_seed(0)
    model = trained_model(data, args)
    test = hopfeed.infer(model, data, input_nodes=data.test_mask, transform=classes)
    accuracy = (test.values == data.y[test.n_id].view(-1)).float().mean()
    print(f"test accuracy with all neighbours: {accuracy:.3f}")
    if args.out:
        hopfeed.infer(model, data, transform=classes, path=args.out, progress=True)
        print(f"wrote the classes of {data.num_nodes} nodes to {args.out}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("source", nargs="?", help="a URI or a store; by default the demo graph")
    parser.add_argument("--out", help="a Parquet file for every node's id and class")
    parser.add_argument("--fanout", type=int, nargs="+", default=[10, 10])
    parser.add_argument("--hidden", type=int, default=64)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    try:
        if args.source and "://" in args.source:
            data = hopfeed.connect(args.source)
        else:
            data = hopfeed.serve(args.source, demo=args.source is None)
        with data:
            run(data, args)
    except hopfeed.Error as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()
