"""`Loader.export_request`: the request of `sample`, for a client in another language."""

from .. import _core
from .._base.errors import ArgumentError
from .._seeds.sampled import Sampled
from .._view.data import RemoteData
from .new_rows import NewRows
from .plan import Plan


def exported(
    data: RemoteData, plan: Plan, seed: int, sampled: Sampled, table: str, pins_version: bool
) -> str:
    owner = sampled.seeds.owner
    if table != owner.name and table in data._graph.types:
        raise ArgumentError(
            f"the seeds are the new rows, and this loader's are of {owner.name!r}, not of "
            f"{table!r}; make a loader for that type"
        )
    _check_no_client_is_needed(plan)
    request = plan.request(seed, 0)
    # A wrong name, or a store that cannot convert rows, should fail here and not in the service.
    trial = request["sample"] | {"seeds": {"node_type": owner.name} | plan.requests.fields}
    no_rows = NewRows({table: []}).request()
    data._graph.connection.prepare(request | {"sample": trial, "new_rows": no_rows})
    request["sample"]["seeds"] = sampled.request() | plan.requests.fields
    request["new_rows"] = [{"table": table}]
    if not pins_version:
        del request["digests"], request["version"]
        request["lineage"] = data._graph.lineage
    return _core.Request(request).to_json().decode()


def _check_no_client_is_needed(plan: Plan) -> None:
    if names := sorted({name for name, _, _ in plan.contents.assigned}):
        raise ArgumentError(
            f"a batch has {names}, which only this process holds; store them with `hopfeed add`, "
            "or leave them out with node_columns or edge_columns"
        )
    if plan.has_uploads:
        raise ArgumentError(
            "the draws go by weights, times or masks that only this process holds; store them "
            "with `hopfeed add`, and pass their names"
        )
    if plan.extras.has_tables:
        raise ArgumentError(
            "a History has no rows for new nodes, and ends with its job; export the request of a "
            "loader without one"
        )
    if plan.options.shapes:
        raise ArgumentError(
            "this process pads batches to fixed_shapes, and the server does not; export the "
            "request of a loader without them"
        )
