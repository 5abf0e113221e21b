"""Runs the CUDA tests, then times epochs and how long the GPU waits. See `docs/benchmarks.md`.

With `--device cpu` the same steps run without a GPU.
"""

import os
import subprocess
import sys
from functools import partial

import hopfeed
import torch
from options import BEST, chosen_options, common_arguments, positive, save, shaped_store
from processes import BENCHES, server
from report import number, table
from training import Recipe, Training, shaped_split
from turns import take_turns

WARM_UP_STEPS = 3


def main() -> None:
    parser = common_arguments(__doc__, ["int8", "cache", "aggregate", BEST])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--steps", type=positive, help="of a turn; by default a whole epoch")
    parser.add_argument("--rounds", type=positive, default=3)
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU; --device cpu tries the script without one")

    tests = [sys.executable, "-m", "pytest", "-m", "cuda", str(BENCHES.parent / "client-py")]
    environment = os.environ | {"HOPFEED_BIN": str(args.hopfeed.resolve())}
    if subprocess.run(tests, env=environment).returncode:
        raise SystemExit("the CUDA tests did not pass, so nothing was timed")

    store, split = shaped_store(args), shaped_split(args.data / args.shape)
    with server(store, args.hopfeed) as (uri, _), hopfeed.connect(uri, format="pyg") as data:
        runs = {
            name: Training(data, split, Recipe(), options, device=args.device)
            for name, options in chosen_options(args).items()
        }
        [steps] = {args.steps or run.steps_per_epoch for run in runs.values()}
        for run in runs.values():
            run.train(WARM_UP_STEPS)
        turns = {name: partial(run.train, steps) for name, run in runs.items()}
        results = take_turns(turns, args.rounds)
        for name, run in runs.items():
            results[name]["accuracy"] = run.accuracy()

    save(args, f"gpu-{args.device}", results)
    device = torch.cuda.get_device_name() if args.device == "cuda" else "no GPU"
    print(f"{device}, {len(os.sched_getaffinity(0))} cores, torch {torch.__version__}")
    rows = [
        [name, number(each["seconds"]), f"{each['waiting']:.1%}", f"{each['accuracy']:.2%}"]
        for name, each in results.items()
    ]
    turn = f"for {steps} steps" if args.steps else "an epoch"
    print(table(["loader", f"seconds {turn}", "the device waits", "test accuracy"], rows))


if __name__ == "__main__":
    main()
