"""Where a loader's time went."""

from dataclasses import dataclass

from .. import _core
from .bottleneck import Setup, Totals, bottleneck


@dataclass
class Stats:
    """Totals over the batches that the trainer has received.

    Batches overlap, so only `waiting_seconds` is time that training lost.
    """

    batches: int = 0
    nodes: int = 0
    edges: int = 0
    bytes: int = 0
    # On the server: waiting for a worker, sampling, and gathering (summed over workers).
    queue_seconds: float = 0.0
    sampling_seconds: float = 0.0
    gathering_seconds: float = 0.0
    # The rest of each call, up to its last byte in place. Gathering runs alongside it.
    network_seconds: float = 0.0
    # The trainer, in `next`. That includes `transform`.
    waiting_seconds: float = 0.0
    # Of the cached columns' rows, as they would travel: those found, and those that were sent.
    hit_bytes: int = 0
    missed_bytes: int = 0
    # Ranking and reading the cache's rows, which is in none of the above.
    fill_bytes: int = 0
    fill_seconds: float = 0.0
    # Each time a batch was asked for again, and those at another replica.
    retries: int = 0
    failovers: int = 0
    # Of `bytes`: the batches that a shard relayed, because their rows' owners cannot be reached.
    relayed_bytes: int = 0
    # Of `waiting_seconds`: the loader's own work on the trainer's thread, and `transform`.
    finishing_seconds: float = 0.0
    transform_seconds: float = 0.0
    # The trainer, from receiving a batch until it asks for the next.
    step_seconds: float = 0.0

    # Of the loader, at its latest batch.
    _setup = Setup()

    @property
    def hit_rate(self) -> float:
        """With one cached column, the share of the batches' rows that the cache had."""
        return self.hit_bytes / max(self.hit_bytes + self.missed_bytes, 1)

    @property
    def bottleneck(self) -> str:
        """What the trainer waits for, and the option that would relieve it."""
        totals = Totals(
            batches=self.batches,
            step=self.step_seconds,
            waiting=self.waiting_seconds,
            finishing=self.finishing_seconds,
            transform=self.transform_seconds,
            queue=self.queue_seconds,
            sampling=self.sampling_seconds,
            gathering=self.gathering_seconds,
            network=self.network_seconds,
            bytes=self.bytes,
            hit_rate=self.hit_rate,
            relayed_bytes=self.relayed_bytes,
        )
        return bottleneck(totals, self._setup)

    def _add(self, replies: list[_core.Reply], waited: float, setup: Setup) -> None:
        self._setup = setup
        self.batches += 1
        self.waiting_seconds += waited
        for reply in replies:
            self._add_reply(reply)

    def _add_reply(self, reply: _core.Reply) -> None:
        (queue, sampling, gathering), (hit, missed) = reply.server_seconds, reply.cached_bytes
        self.nodes += reply.num_nodes
        self.edges += reply.num_edges
        self.bytes += reply.bytes
        self.relayed_bytes += reply.bytes * reply.is_relayed
        self.hit_bytes += hit
        self.missed_bytes += missed
        self.queue_seconds += queue
        self.sampling_seconds += sampling
        self.gathering_seconds += gathering
        self.network_seconds += max(reply.seconds - queue - sampling, 0.0)

    def __str__(self) -> str:
        batches = max(self.batches, 1)
        stages = {
            "queue": self.queue_seconds,
            "sampling": self.sampling_seconds,
            "gathering": self.gathering_seconds,
            "network": self.network_seconds,
            "trainer waiting": self.waiting_seconds,
        }
        times = ", ".join(f"{name} {1e3 * total / batches:.1f}" for name, total in stages.items())
        cache = (
            f"; cache hits {self.hit_rate:.0%}, after a fill of {self.fill_bytes / 1e6:.1f} MB in "
            f"{self.fill_seconds:.1f} s"
        )
        retries = f"; asked again {self.retries} times, {self.failovers} of them at another replica"
        return (
            f"{self.batches} batches of {self.nodes // batches:,} nodes and "
            f"{self.bytes / batches / 1e6:.1f} MB; ms a batch: {times}"
            + (cache if self.hit_bytes or self.missed_bytes else "")
            + (retries if self.retries else "")
            + f"\nbottleneck: {self.bottleneck}"
        )
