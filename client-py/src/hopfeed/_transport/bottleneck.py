"""Names what a trainer waits for, and the options that would relieve it."""

from dataclasses import dataclass

PREFETCH = 3
# A trainer that waits for less of its time than this gains little from any option.
_NOTICEABLE_WAIT = 0.05
# A smaller batch takes a round trip, whatever the bandwidth.
_SMALL_BATCH_BYTES = 256 << 10
# Above this, the cache has left few rows to save on.
_HIGH_HIT_RATE = 0.9
_MOST_REMEDIES = 2


@dataclass(frozen=True)
class Totals:
    """Seconds and bytes over `batches`, as `Stats` has them."""

    batches: int
    step: float
    waiting: float
    finishing: float = 0.0
    transform: float = 0.0
    queue: float = 0.0
    sampling: float = 0.0
    gathering: float = 0.0
    network: float = 0.0
    bytes: int = 0
    hit_rate: float = 0.0
    # Rows that the answering shard fetched from others, since the trainer cannot reach those.
    relayed_bytes: int = 0


@dataclass(frozen=True)
class Setup:
    """What a loader has turned on, and what it could."""

    # Whether the engine is in this process, as with `hopfeed.open`.
    is_embedded: bool = False
    prefetch: int = PREFETCH
    # With a `History`, `staleness` bounds `prefetch`.
    has_tables: bool = False
    # The stored name of the widest column of floats whose rows travel, and that loader's name for
    # it if `transfer_dtype` has to name it.
    features: str | None = None
    features_key: str | None = None
    # The dtype that they travel in, and those of their stored copies.
    transfer_dtype: str | None = None
    stored_copies: tuple[str, ...] = ()
    # Whether the store has nothing of them but one copy, and so can take no other.
    is_only_quantized: bool = False
    # Whether this process's cores dequantize rows, and `dequantize=False` would spare them.
    dequantizes_on_host: bool = False
    can_cache: bool = False
    has_cache: bool = False
    can_aggregate: bool = False
    sends_edge_ids: bool = False
    # The names of values that the script assigned, whose rows the trainer's thread takes.
    assigned: tuple[str, ...] = ()
    pads_on_host: bool = False


def bottleneck(totals: Totals, setup: Setup) -> str:
    if totals.batches < 2:
        return "not known until the trainer has taken two batches"
    share = totals.waiting / max(totals.waiting + totals.step, 1e-9)
    if share < _NOTICEABLE_WAIT:
        return f"the model (the trainer waits {share:.0%} of its time); no loader option would help"
    cause, remedies = _cause(totals, setup)
    remedy = ", or ".join([each for each in remedies if each][:_MOST_REMEDIES])
    return f"{cause} (the trainer waits {share:.0%} of its time); try {remedy}"


# The likeliest to help first. One that does not apply is false, and the last always applies.
Remedies = list[str | bool | None]


def _cause(totals: Totals, setup: Setup) -> tuple[str, list[str]]:
    cause, remedies = _on_trainer(totals, setup) or _in_calls(totals, setup)
    return cause, [each for each in remedies if isinstance(each, str)]


def _on_trainer(totals: Totals, setup: Setup) -> tuple[str, Remedies] | None:
    if totals.finishing + totals.transform < totals.waiting / 2:
        return None
    if totals.transform > totals.finishing:
        return "the transform", ["storing what it computes with `hopfeed add`, or a faster one"]
    return "the loader's work on the trainer's thread", [
        bool(setup.assigned) and f"storing {setup.assigned[0]} with `hopfeed add`",
        setup.pads_on_host and "a GPU as device, which then pads the batches",
        "a larger batch_size",
    ]


def _in_calls(totals: Totals, setup: Setup) -> tuple[str, Remedies]:
    where = "in this process" if setup.is_embedded else "on the server"
    cores = "more --threads or replicas"
    if setup.is_embedded:
        cores = "more threads in hopfeed.open, or a server on another machine"
    deeper = "prefetch and staleness" if setup.has_tables else "prefetch"
    longest = max(totals.queue, totals.sampling, totals.network)
    is_queued = totals.queue == longest
    # More calls in flight only lengthen a queue, but the first one at least overlaps the step.
    hides = totals.step > _NOTICEABLE_WAIT * totals.waiting
    if setup.prefetch < PREFETCH and (not is_queued or (hides and not setup.prefetch)):
        return "too few batches on their way", [f"raising {deeper} to {PREFETCH}"]
    is_gathering = totals.gathering > totals.sampling
    if is_queued:
        spared = _less_gathering(totals, setup) if is_gathering else []
        return f"the queue for a worker {where}", [cores, *spared]
    if totals.sampling == longest:
        # A batch is partly sampled on one thread, so idle workers need further batches.
        is_idle = totals.queue < totals.sampling / 10
        more = f"a larger {deeper}" if is_idle else cores
        return f"sampling {where}", [more, "lower fan-outs"]
    if setup.is_embedded or totals.gathering > totals.network / 2:
        return f"gathering rows {where}", [*_less_gathering(totals, setup), cores]
    if totals.relayed_bytes > totals.bytes / 4:
        return "the network between the shards, which relay rows", [
            "--peers addresses that the trainer can reach"
        ]
    if totals.bytes < _SMALL_BATCH_BYTES * totals.batches:
        return "the network's round trips", [f"a larger {deeper}", "a larger batch_size"]
    return "the network", [
        *_fewer_bytes(totals, setup),
        "hopfeed.open on a local copy of the store",
    ]


def _quantized(setup: Setup, dtype: str) -> str:
    if setup.features_key:
        return f'transfer_dtype={{"{setup.features_key}": "{dtype}"}}'
    return f'transfer_dtype="{dtype}"'


def _sends_rows(totals: Totals, setup: Setup) -> bool:
    return setup.features is not None and totals.hit_rate < _HIGH_HIT_RATE


def _caching(totals: Totals, setup: Setup) -> str | bool:
    if setup.has_cache:
        return totals.hit_rate < _HIGH_HIT_RATE and "a larger cache"
    return setup.can_cache and 'cache="auto"'


def _less_gathering(totals: Totals, setup: Setup) -> Remedies:
    """A `transfer_dtype` by itself adds to the gathering, which then converts each row too."""
    smaller = None
    if _sends_rows(totals, setup) and not setup.is_only_quantized:
        dtype = setup.transfer_dtype or next(iter(setup.stored_copies), "int8")
        store = f"`hopfeed add STORE --quantize {setup.features}={dtype}`"
        steps = [store] * (dtype not in setup.stored_copies)
        smaller = " with ".join(steps + [_quantized(setup, dtype)] * (not setup.transfer_dtype))
    return [
        smaller or None,
        setup.is_embedded and setup.dequantizes_on_host and "dequantize=False",
        _caching(totals, setup),
    ]


def _fewer_bytes(totals: Totals, setup: Setup) -> Remedies:
    sends_rows, dtype = _sends_rows(totals, setup), setup.transfer_dtype
    return [
        sends_rows and dtype not in ("int8", "int4") and _quantized(setup, "int8"),
        _caching(totals, setup),
        sends_rows and setup.can_aggregate and 'aggregate="mean" for a GraphSAGE',
        sends_rows and setup.dequantizes_on_host and "dequantize=False",
        sends_rows and dtype == "int8" and _quantized(setup, "int4"),
        setup.sends_edge_ids and "edge_ids=False",
    ]
