"""Trains 3-layer GraphSAGE on our loader and on PyG's, in turns. See `docs/benchmarks.md`."""

import os
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from options import BEST, chosen_options, common_arguments, positive, save, shaped_store
from processes import server, training_script
from report import number, table
from turns import take_turns


def main() -> None:
    parser = common_arguments(__doc__, [BEST])
    parser.add_argument("--peers", type=Path, required=True, help="holds the pyg prefix")
    parser.add_argument("--pyg-workers", type=int, nargs="+", default=[0, 1], help="a run for each")
    parser.add_argument("--steps", type=positive, help="of a turn; by default a whole epoch")
    parser.add_argument("--hidden", type=positive, default=256)
    parser.add_argument("--rounds", type=positive, default=3)
    args = parser.parse_args()

    with ExitStack() as stack:
        uri, _ = stack.enter_context(server(shaped_store(args), args.hopfeed))
        tasks: dict[str, dict[str, Any]] = {
            f"PyG ({count}w)": {"options": {"num_workers": count, "persistent_workers": count > 0}}
            for count in args.pyg_workers
        }
        peers = list(tasks)
        tasks |= {
            name: {"uri": uri, "options": each} for name, each in chosen_options(args).items()
        }
        shared = {"graph": str(args.data / args.shape), "hidden": args.hidden}
        shared["threads"] = len(os.sched_getaffinity(0))
        scripts = {
            name: stack.enter_context(training_script(shared | task, args.peers))
            for name, task in tasks.items()
        }
        [epoch] = {int(script.receive()["steps_per_epoch"]) for script in scripts.values()}
        steps = args.steps or epoch
        if args.steps:
            # Starting workers and filling the queue would weigh too much on a few steps.
            for script in scripts.values():
                script.ask(1)
        turns = {name: partial(script.ask, steps) for name, script in scripts.items()}
        results = take_turns(turns, args.rounds)
        for name, script in scripts.items():
            results[name] |= script.ask(None)

    save(args, f"epochs-{steps}-steps", results)
    fastest = min(results[name]["seconds"] for name in peers)
    rows = [
        [
            name,
            number(each["seconds"]),
            f"**{fastest / each['seconds']:.1f}x**",
            f"{each['waiting']:.1%}",
            f"{each['accuracy']:.2%}",
        ]
        for name, each in results.items()
    ]
    turn = f"for {steps} steps of an epoch's {epoch}" if args.steps else "an epoch"
    header = ["loader", f"seconds {turn}", "against PyG", "waiting for batches", "test accuracy"]
    print(table(header, rows))


if __name__ == "__main__":
    main()
