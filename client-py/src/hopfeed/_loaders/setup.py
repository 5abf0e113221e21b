"""What the advice of `loader.stats` has to know of a loader."""

from .._batches.aggregate import can_aggregate
from .._batches.caching import stored_row_bytes, worth_caching
from .._batches.row_cache import Caches
from .._transport.bottleneck import Setup
from .._view.data import RemoteData
from .._view.frame import EMBEDDING, TF
from .contents import Contents
from .options import Options


def find_setup(
    data: RemoteData, options: Options, contents: Contents, caches: Caches, asks_for_cache: bool
) -> Setup:
    whole = {each.source.column for each in caches.values() if not each.nodes}
    sent = [each for each in contents.maker.delivered if each.column not in whole]
    # A lone number is no shorter with a scale beside it.
    floats = [each for each in sent if "float" in each.column.dtype and each.column.shape[1:]]
    # Of a frame, only the embeddings can be quantized.
    floats = [each for each in floats if each.column.stype in ("", EMBEDDING)]
    widest = max(floats, key=lambda each: stored_row_bytes(each.column), default=None)
    dtype = contents.quantized.get(widest.column) if widest else None
    only = widest.column.quantized[0] if widest and widest.column.is_only_quantized else None
    if widest and {dtype, widest.column.dtype} <= {"float16", "bfloat16"}:
        # Rows that would get no shorter travel as they are.
        dtype = None
    parts = contents.maker.parts.values()
    names = (n for part in parts for n, c in part.remote.items() if widest and c is widest.column)
    # A dict that the script has passed is added to, since one dtype would drop its other columns.
    is_implied = widest and widest.is_x and not isinstance(options.transfer_dtype, dict)
    key = TF if widest and widest.column.stype else next(names, None)
    is_plain, has_cache = data._graph.is_plain, len(caches) > len(whole)
    return Setup(
        is_embedded=data._graph.connection.is_embedded,
        prefetch=options.prefetch,
        has_tables=contents.extras.has_tables,
        features=(widest.column.name if is_plain else widest.column.path) if widest else None,
        features_key=None if is_implied else key,
        transfer_dtype=dtype if not only or (only, dtype) == ("int8", "int4") else only,
        is_only_quantized=bool(only),
        stored_copies=widest.column.quantized if widest else (),
        dequantizes_on_host=options.dequantize
        and contents.quantized.keys().isdisjoint(contents.extras.columns)
        and bool(widest and widest.device is None and dtype in ("int8", "int4")),
        can_cache=not asks_for_cache and bool(worth_caching(sent)),
        has_cache=has_cache,
        can_aggregate=not (options.aggregate or contents.extras.requests)
        and any(each.is_x for each in sent)
        and can_aggregate(data, options.sampling, options.fanouts),
        sends_edge_ids=options.edge_ids,
        assigned=tuple(name for part in parts for name, v in part.local.items() if v.owner),
        pads_on_host=bool(options.shapes) and not any(contents.staged().values()),
    )
