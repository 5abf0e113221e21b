"""Trains a classifier of customers who leave, and a recommender, on the tables of a shop.

The model is made of RelBench's own layers. See docs/shop.md.
"""

import argparse
import zlib
from pathlib import Path
from typing import Any

import hopfeed
import hopfeed.relbench
import pandas as pd
import torch
import torch.nn.functional as F
import torch_frame
from relbench.modeling.nn import HeteroEncoder, HeteroGraphSAGE, HeteroTemporalEncoder
from sklearn.metrics import roc_auc_score

CHANNELS, WORD_BUCKETS, TOP = 32, 64, 10
FANOUT = [10, 1]
LATEST: dict[str, Any] = {"time_attr": "time", "temporal_strategy": "last"}
ENCODERS = {
    # Without a strategy, a missing number would make the weights NaN.
    torch_frame.numerical: (
        torch_frame.nn.LinearEncoder,
        {"na_strategy": torch_frame.NAStrategy.MEAN},
    ),
    torch_frame.categorical: (torch_frame.nn.EmbeddingEncoder, {}),
    torch_frame.multicategorical: (torch_frame.nn.MultiCategoricalEmbeddingEncoder, {}),
    torch_frame.embedding: (torch_frame.nn.LinearEmbeddingEncoder, {}),
}


def embed_words(texts: list[str]) -> torch.Tensor:
    """Counts words. A language model's `encode` can take its place."""
    counts = torch.zeros(len(texts), WORD_BUCKETS)
    for row, text in enumerate(texts):
        for word in text.split():
            counts[row, zlib.crc32(word.encode()) % WORD_BUCKETS] += 1
    # The encoder's first weights are so small that plain counts would drown in the other features.
    return 200 * counts


class Model(torch.nn.Module):
    def __init__(self, data: Any, width: int) -> None:
        super().__init__()
        self.encoder = HeteroEncoder(
            CHANNELS,
            {name: tf.col_names_dict for name, tf in data.tf_dict.items()},
            data.col_stats,
            torch_frame_model_kwargs={"channels": CHANNELS, "num_layers": 1, "dropout_prob": 0},
            default_stype_encoder_cls_kwargs=ENCODERS,
        )
        self.ages = HeteroTemporalEncoder(list(data.time_dict), CHANNELS)
        self.gnn = HeteroGraphSAGE(data.node_types, data.edge_types, CHANNELS)
        self.head = torch.nn.Linear(CHANNELS, width)

    def forward(self, batch: Any, seeds: str) -> Any:
        x, seed_time = self.encoder(batch.tf_dict), batch[seeds].seed_time
        for name, age in self.ages(seed_time, batch.time_dict, batch.batch_dict).items():
            x[name] = x[name] + age
        return self.head(self.gnn(x, batch.edge_index_dict)[seeds][: len(seed_time)])


class Recommender(Model):
    """Its outputs are centred, or training would at first make them all alike."""

    def __init__(self, data: Any) -> None:
        super().__init__(data, CHANNELS)
        norms = {name: torch.nn.BatchNorm1d(CHANNELS, affine=False) for name in data.node_types}
        self.norms = torch.nn.ModuleDict(norms)

    def forward(self, batch: Any, seeds: str) -> Any:
        return 0.3 * self.norms[seeds](super().forward(batch, seeds))


def step(optimizer: torch.optim.Optimizer, loss: Any) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@torch.no_grad()
def predict(model: Model, data: Any, seeds: Any, node_type: str, **options: Any) -> torch.Tensor:
    loader = hopfeed.NeighborLoader(data, FANOUT, seeds, batch_size=512, **LATEST, **options)
    return torch.cat([model.eval()(batch, node_type) for batch in loader]).cpu()


def churn(data: Any, args: argparse.Namespace) -> None:
    train, test = (
        hopfeed.TaskTable(
            data, args.tasks / f"churn-{period}.parquet", "customer", id="customer_id"
        )
        for period in ("train", "test")
    )
    model = Model(data, 1).to(args.device)
    optimizer = torch.optim.Adam(model.parameters(), 0.005)
    loader = hopfeed.NeighborLoader(
        data, FANOUT, train, batch_size=args.batch_size, shuffle=True, **LATEST
    )
    for _ in range(args.epochs):
        for batch in loader:
            logits, left = model(batch, "customer").squeeze(1), batch["customer"].y.float()
            step(optimizer, F.binary_cross_entropy_with_logits(logits, left))
    print(f"churn: test AUC {roc_auc_score(test.y, predict(model, data, test, 'customer')):.3f}")


def recommend(data: Any, args: argparse.Namespace) -> None:
    path = args.tasks / "recommend-train.parquet"
    train = hopfeed.TaskTable(data, path, "customer", id="customer_id", target_type="product")
    model = Recommender(data).to(args.device)
    optimizer = torch.optim.Adam(model.parameters(), 0.005)
    loader = hopfeed.relbench.LinkNeighborLoader(
        data, FANOUT, train, batch_size=args.batch_size, share_same_time=True, **LATEST
    )
    for _ in range(args.epochs):
        for sources, positives, negatives in loader:
            customers = model(sources, "customer")
            bought = (customers * model(positives, "product")).sum(1, keepdim=True)
            scores = torch.cat([bought, customers @ model(negatives, "product").T], 1)
            step(optimizer, -scores.log_softmax(1)[:, 0].mean())

    test = pd.read_parquet(args.tasks / "recommend-test.parquet")
    asked = hopfeed.TaskTable(data, test, "customer", id="customer_id", label=False)
    count = data["product"].num_nodes
    products = predict(model, data, "product", "product", input_time=[test["date"].max()] * count)
    best = (predict(model, data, asked, "customer") @ products.T).topk(TOP).indices
    ids = data["product"].original_ids(best.flatten()).reshape(-1, TOP).tolist()
    hits = sum(len({*mine} & {*theirs}) for mine, theirs in zip(ids, test["products"], strict=True))
    recall = hits / test["products"].map(len).sum()
    print(f"recommend: test recall at {TOP} {recall:.3f}, by chance {TOP / count:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", help="a folder, a URL in a bucket, or a server's URI")
    parser.add_argument("--tasks", type=Path, required=True, help="the folder of the task tables")
    parser.add_argument("--spec", help="first builds the store anew from this spec")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    torch.manual_seed(0)
    if args.spec:
        hopfeed.build(args.spec, args.store, overwrite=True, text_embedder=embed_words)
    is_served = args.store.startswith("grpc")
    with hopfeed.connect(args.store) if is_served else hopfeed.open(args.store) as data:
        data.to(args.device)
        churn(data, args)
        recommend(data, args)


if __name__ == "__main__":
    main()
