"""Trains GraphSAGE on batches from a hopfeed server, and prints the test accuracy.

    train_sage.py                    # starts a server for the synthetic demo graph
    train_sage.py path/to/store      # starts a server for a store
    train_sage.py grpc://host:8815   # uses a running server, or all that have this name

The graph needs `x`, `y`, `train_mask` and `test_mask`. Only `data` and the loaders differ from a
plain PyG script, and for --aggregate the model, which is PyG's with the further argument `x_agg`.
"""

import argparse
import hashlib
from collections.abc import Iterable
from typing import Any

import hopfeed
import torch
from hopfeed.nn import GraphSAGE
from torch.nn.functional import cross_entropy
from tqdm import tqdm


def seed_outputs(model: torch.nn.Module, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """The predictions and labels of the seeds, which are a batch's first nodes."""
    logits = model(batch.x.float(), batch.edge_index, x_agg=getattr(batch, "x_agg", None))
    return logits[: batch.batch_size], batch.y[: batch.batch_size].view(-1).long()


def tensor_bytes(batch: Any) -> bytes:
    tensors = (value for _, value in sorted(batch.items()) if torch.is_tensor(value))
    flat = (tensor.cpu().contiguous().view(-1).view(torch.uint8) for tensor in tensors)
    return b"".join(values.numpy().tobytes() for values in flat)


def train(model: torch.nn.Module, loader: Any, args: argparse.Namespace) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=args.learning_rate)
    model.train()
    with tqdm(total=args.epochs * len(loader), unit="batch") as progress:
        for epoch in range(1, args.epochs + 1):
            digest = hashlib.sha256()
            for batch in loader:
                if args.digest:
                    digest.update(tensor_bytes(batch))
                optimizer.zero_grad()
                loss = cross_entropy(*seed_outputs(model, batch))
                torch.autograd.backward(loss)
                optimizer.step()
                progress.set_postfix(epoch=epoch, loss=f"{loss.item():.3f}", refresh=False)
                progress.update()
            if args.digest:
                progress.write(f"epoch {epoch} digest: {digest.hexdigest()}")


def accuracy(model: torch.nn.Module, loader: Iterable[Any]) -> float:
    model.eval()
    correct = total = 0
    with torch.no_grad():
        for batch in loader:
            logits, labels = seed_outputs(model, batch)
            correct += int((logits.argmax(dim=-1) == labels).sum())
            total += len(labels)
    return correct / total


def run(data: Any, loader_class: Any, args: argparse.Namespace) -> tuple[float, Any]:
    """Returns the test accuracy and the training loader."""
    torch.manual_seed(args.seed)
    data = data.to(args.device)
    options = {"num_neighbors": args.fanout, "batch_size": args.batch_size}
    for name in ("aggregate", "transfer_dtype", "cache"):
        if value := getattr(args, name):
            options[name] = value
    train_loader = loader_class(data, input_nodes=data.train_mask, shuffle=True, **options)
    test_loader = loader_class(data, input_nodes=data.test_mask, **options)
    sizes = (data.num_features, args.hidden, len(args.fanout), data.num_classes)
    model = GraphSAGE(*sizes, dropout=args.dropout, aggr=args.aggregate or "mean").to(args.device)
    train(model, train_loader, args)
    return accuracy(model, test_loader), train_loader


def size_or_share(text: str) -> str | float:
    return text if text[-1:].isalpha() else float(text)


def arguments() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("source", nargs="?", help="a URI or a store; by default the demo graph")
    parser.add_argument("--graph", help="its name, where the server holds several")
    parser.add_argument("--fanout", type=int, nargs="+", default=[10, 10])
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--hidden", type=int, default=64)
    parser.add_argument("--dropout", type=float, default=0.5)
    parser.add_argument("--learning-rate", type=float, default=0.01)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--digest", action="store_true", help="hash each epoch's batches")
    fewer = parser.add_argument_group("fewer bytes a batch")
    fewer.add_argument("--aggregate", choices=["mean", "sum"], help="reduce the last hop remotely")
    fewer.add_argument("--transfer-dtype", choices=["float16", "bfloat16", "int8", "int4"])
    fewer.add_argument("--cache", type=size_or_share, help="rows to keep here, as 2GB or 0.2")
    return parser


def main() -> None:
    args = arguments().parse_args()
    try:
        if args.source and "://" in args.source:
            data = hopfeed.connect(args.source, graph=args.graph)
        else:
            data = hopfeed.serve(args.source, demo=args.source is None)
        with data:
            test_accuracy, loader = run(data, hopfeed.NeighborLoader, args)
    except hopfeed.Error as error:
        raise SystemExit(f"error: {error}") from None
    print(loader.stats)
    print(f"test accuracy: {test_accuracy:.3f}")


if __name__ == "__main__":
    main()
