"""Fits one of PyGOD's detectors on a served graph, and prints the nodes that stand out most.

    detect_outliers.py                                 # the synthetic demo graph
    detect_outliers.py path/to/store --label y         # starts a server, and prints the AUC too
    detect_outliers.py grpc://host:8815 --detector GAE

The graph needs `x`. docs/pygod.md builds one with known outliers.
"""

import argparse
from typing import Any

import hopfeed
import hopfeed.pygod
import torch
from pygod.metric import eval_roc_auc


def run(data: Any, args: argparse.Namespace) -> None:
    torch.manual_seed(args.seed)
    label = data[args.label][:].view(-1) != 0 if args.label else None
    detector = getattr(hopfeed.pygod, args.detector)(
        num_layers=len(args.fanout),
        # GAAN samples one hop, however many layers it has.
        num_neigh=args.fanout[:1] if args.detector == "GAAN" else args.fanout,
        batch_size=args.batch_size,
        epoch=args.epochs,
        gpu=args.gpu,
        verbose=1,
    )
    scores = detector.fit(data).decision_score_
    highest = scores.topk(min(args.top, len(scores)))
    for node, score in zip(data.original_ids(highest.indices), highest.values, strict=True):
        print(f"node {node}: {score:.3f}")
    if label is not None:
        print(f"AUC: {eval_roc_auc(label, scores):.3f}")


def arguments() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("source", nargs="?", help="a URI or a store; by default the demo graph")
    parser.add_argument("--graph", help="its name, where the server holds several")
    parser.add_argument("--detector", choices=hopfeed.pygod.__all__, default="DOMINANT")
    parser.add_argument("--label", help="a node column that is nonzero at the true outliers")
    parser.add_argument("--fanout", type=int, nargs="+", default=[5, 3], help="one for each layer")
    parser.add_argument("--batch-size", type=int, default=512)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--top", type=int, default=10, help="how many nodes to print")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--gpu", type=int, default=-1, help="its index; by default the CPU")
    return parser


def main() -> None:
    args = arguments().parse_args()
    try:
        if args.source and "://" in args.source:
            data = hopfeed.connect(args.source, graph=args.graph)
        else:
            data = hopfeed.serve(args.source, demo=args.source is None)
        with data:
            run(data, args)
    except hopfeed.Error as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()
