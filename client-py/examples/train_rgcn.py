"""Trains an R-GCN on a heterogeneous graph, and prints the test accuracy.

    train_rgcn.py path/to/acm         # starts a server for a store
    train_rgcn.py grpc://host:8815    # uses a running server

docs/datasets.md builds the ACM graph. Any other will do in which the `--target` type has `y`,
`train_mask` and `test_mask`. Node types without `x` get a learned embedding.
"""

import argparse
from typing import Any

import hopfeed
import torch
from torch.nn import Embedding, Linear, ModuleDict, ModuleList
from torch.nn.functional import cross_entropy, dropout
from torch_geometric.nn import HeteroConv, SAGEConv


class RelationalLayer(torch.nn.Module):
    """Adds the mean message of each relation to a transform of the node itself."""

    def __init__(self, widths: dict[str, int], edge_types: list[Any], out: int) -> None:
        super().__init__()
        self.own = ModuleDict({key: Linear(width, out) for key, width in widths.items()})
        self.relations = HeteroConv(
            {key: SAGEConv(widths[key[0]], out, root_weight=False) for key in edge_types}
        )

    def forward(self, rows: dict[str, Any], edges: dict[Any, Any]) -> dict[str, Any]:
        messages = self.relations(rows, edges)
        return {key: self.own[key](x) + messages.get(key, 0) for key, x in rows.items()}


class RGCN(torch.nn.Module):
    def __init__(self, data: Any, target: str, hidden: int, depth: int) -> None:
        super().__init__()
        self.target = target
        bare = [key for key in data.node_types if "x" not in data[key]]
        self.embeddings = ModuleDict({key: Embedding(data[key].num_nodes, hidden) for key in bare})
        widths = {key: data[key].num_features or hidden for key in data.node_types}
        self.layers = ModuleList()
        for out in [hidden] * (depth - 1) + [data[target].num_classes]:
            self.layers.append(RelationalLayer(widths, data.edge_types, out))
            widths = dict.fromkeys(widths, out)

    def forward(self, batch: Any) -> torch.Tensor:
        """The logits of the seeds, which are the first nodes of their type."""
        rows = {
            key: self.embeddings[key](nodes.n_id) if key in self.embeddings else nodes.x.float()
            for key, nodes in batch.node_items()
        }
        for index, layer in enumerate(self.layers):
            if index:
                rows = {key: dropout(x.relu(), 0.5, self.training) for key, x in rows.items()}
            rows = layer(rows, batch.edge_index_dict)
        logits: torch.Tensor = rows[self.target][: batch[self.target].batch_size]
        return logits


def run(data: Any, args: argparse.Namespace) -> float:
    """Returns the test accuracy."""
    torch.manual_seed(args.seed)
    data, nodes = data.to(args.device), data[args.target]
    train_loader, test_loader = (
        hopfeed.NeighborLoader(
            data, args.fanout, (args.target, mask), batch_size=args.batch_size, shuffle=shuffle
        )
        for mask, shuffle in [(nodes.train_mask, True), (nodes.test_mask, False)]
    )
    model = RGCN(data, args.target, args.hidden, len(args.fanout)).to(args.device)

    def labels(batch: Any) -> Any:
        return batch[args.target].y[: batch[args.target].batch_size].view(-1).long()

    optimizer = torch.optim.Adam(model.parameters(), lr=args.learning_rate)
    for epoch in range(1, args.epochs + 1):
        total = 0.0
        for batch in train_loader:
            optimizer.zero_grad()
            loss = cross_entropy(model(batch), labels(batch))
            torch.autograd.backward(loss)
            optimizer.step()
            total += loss.item()
        print(f"epoch {epoch}: loss {total / len(train_loader):.3f}")

    model.eval()
    with torch.no_grad():
        hits = torch.cat([model(batch).argmax(dim=-1) == labels(batch) for batch in test_loader])
    return float(hits.float().mean())


def arguments() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("source", help="a URI or a store")
    parser.add_argument("--graph", help="its name, where the server holds several")
    parser.add_argument("--target", default="paper", help="the node type to classify")
    parser.add_argument("--fanout", type=int, nargs="+", default=[10, 10])
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--hidden", type=int, default=64)
    parser.add_argument("--learning-rate", type=float, default=0.01)
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser


def main() -> None:
    args = arguments().parse_args()
    try:
        is_uri = "://" in args.source
        data = hopfeed.connect(args.source, args.graph) if is_uri else hopfeed.serve(args.source)
        with data:
            print(f"test accuracy: {run(data, args):.3f}")
    except hopfeed.Error as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()
