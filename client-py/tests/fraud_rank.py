"""Runs the fraud example as one rank, and saves what it saw beside the checkpoint."""

import functools

import hopfeed
import torch
import train_fraud

epochs = train_fraud.arguments().parse_args().epochs
run, save, batches = train_fraud.run, train_fraud.save, []


def keep(batch):
    batches.append(batch)
    return batch


def save_all_but_the_last(parts, args):
    if parts["loader"].state_dict()["epoch"] < epochs - 1:
        save(parts, args)


def run_and_resume(data, args):
    """The second run finds the checkpoint of a job that was killed in its last epoch."""
    saved = {"weights": run(data, args).state_dict(), "batches": list(batches)}
    saved["resumed"] = run(data, args).state_dict()
    torch.save(saved, args.checkpoint.with_name(f"rank{torch.distributed.get_rank()}.pt"))


hopfeed.NeighborLoader = functools.partial(hopfeed.NeighborLoader, transform=keep)
train_fraud.run, train_fraud.save = run_and_resume, save_all_but_the_last
train_fraud.main()
