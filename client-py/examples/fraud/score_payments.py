"""Scores payments that are in no store, over HTTP, with the model of `train_fraud.py`.

    python score_payments.py grpc://host:8815 --checkpoint model.pt

A POST to /score has a JSON object with a row under "payment". It may also have rows under "card"
and "merchant", which count only where the store lacks them. docs/fraud.md has an example.
"""

import argparse
import json
import math
import sys
import threading
import time
from functools import partial
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import hopfeed
import pyarrow as pa
import torch
from train_fraud import PAYMENT, RGCN, SAMPLING

MAX_BODY_BYTES = 16_384
# A live caller wants an error sooner than a trainer, which waits for a server to come back.
SERVER_TIMEOUT_SECONDS = 5
TEXT, NUMBER, FLAG = pa.string(), pa.float64(), pa.int64()
# A live payment has neither a verdict nor a period.
COLUMNS = {
    PAYMENT: {
        "payment_id": TEXT,
        "card_id": TEXT,
        "merchant_id": TEXT,
        "paid_at": pa.timestamp("ms"),
        "log_amount": NUMBER,
        "is_contactless": FLAG,
    },
    "card": {"card_id": TEXT, "credit_limit": NUMBER, "is_business": FLAG},
    "merchant": {"merchant_id": TEXT, "size": NUMBER, "is_online": FLAG},
}


class BadRequest(Exception):
    """The message tells the caller what to mend."""


def parse_row(name: str, row: Any) -> pa.Table:
    if not isinstance(row, dict) or row.keys() != COLUMNS[name].keys() or None in row.values():
        raise BadRequest(f"{name} is an object with a value for each of {list(COLUMNS[name])}")
    cells = {}
    for column, kind in COLUMNS[name].items():
        try:
            cells[column] = pa.array([row[column]]).cast(kind)
        except (pa.ArrowException, ValueError, OverflowError):
            raise BadRequest(f"{column} of {name} cannot be read as {kind}") from None
        if kind == NUMBER and not math.isfinite(cells[column][0].as_py()):
            raise BadRequest(f"{column} of {name} is not finite")
    return pa.table(cells)


def parse_body(body: bytes) -> dict[str, pa.Table]:
    try:
        rows = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise BadRequest(f"the body is not JSON: {error}") from None
    if not isinstance(rows, dict) or PAYMENT not in rows or rows.keys() - COLUMNS.keys():
        raise BadRequest("the body is an object with payment, and perhaps card and merchant")
    return {name: parse_row(name, row) for name, row in rows.items()}


class Scorer:
    def __init__(self, data: Any, checkpoint: Path) -> None:
        saved = torch.load(checkpoint, map_location="cpu", weights_only=True)
        if "fanout" not in saved:
            raise SystemExit(f"error: {checkpoint} lacks its fan-out; train one more epoch")
        self._model = RGCN(data, saved["hidden"], len(saved["fanout"])).eval()
        self._model.load_state_dict(saved["model"])
        self._fanout = saved["fanout"]
        self._move_to(data)

    def _move_to(self, data: Any) -> None:
        self._loader: Any = hopfeed.NeighborLoader(data, self._fanout, PAYMENT, **SAMPLING)

    def follow_versions(self, seconds: float) -> None:
        while True:
            time.sleep(seconds)
            try:
                if (newest := self._loader.data.refresh()).version != self._loader.data.version:
                    self._move_to(newest)
            except hopfeed.Error as error:
                print(f"staying on version {self._loader.data.version}: {error}", file=sys.stderr)

    def score(self, tables: dict[str, pa.Table]) -> dict[str, Any]:
        # One request keeps to one version, even if another thread moves on meanwhile.
        loader = self._loader
        # A caller cannot know whether its card has been appended by now.
        new = {
            name: row
            for name, row in tables.items()
            if name == PAYMENT
            or loader.data[name].lookup(row[f"{name}_id"].to_pylist(), default=-1)[0] < 0
        }
        with torch.no_grad():
            logit = self._model(loader.sample(new=new))
        if not logit.isfinite():
            raise BadRequest("a number is too large for the model")
        return {"score": logit.sigmoid().item(), "version": loader.data.version}


class Handler(BaseHTTPRequestHandler):
    # A caller that stalls gives up its thread after so many seconds.
    timeout = 10

    def __init__(self, scorer: Scorer, *arguments: Any) -> None:
        self._scorer = scorer
        super().__init__(*arguments)

    def _answer(self) -> tuple[HTTPStatus, dict[str, Any]]:
        length = self.headers.get("Content-Length", "")
        if not length.isdecimal():
            return HTTPStatus.LENGTH_REQUIRED, {"error": "a request needs a Content-Length"}
        if float(length) > MAX_BODY_BYTES:
            error = f"a body has at most {MAX_BODY_BYTES} bytes"
            return HTTPStatus.REQUEST_ENTITY_TOO_LARGE, {"error": error}
        body = self.rfile.read(int(length))
        if self.path != "/score":
            return HTTPStatus.NOT_FOUND, {"error": "the only path is /score"}
        try:
            return HTTPStatus.OK, self._scorer.score(parse_body(body))
        except (BadRequest, hopfeed.ArgumentError, hopfeed.NotFoundError) as error:
            return HTTPStatus.BAD_REQUEST, {"error": str(error)}
        except hopfeed.Error as error:
            return HTTPStatus.SERVICE_UNAVAILABLE, {"error": str(error)}

    def _send(self, status: HTTPStatus, answer: dict[str, Any]) -> None:
        body = json.dumps(answer).encode() + b"\n"
        self.send_response(status)
        self.send_header("Allow", "POST")
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_POST(self) -> None:
        self._send(*self._answer())

    def do_GET(self) -> None:
        self._send(HTTPStatus.METHOD_NOT_ALLOWED, {"error": "POST a payment to /score"})


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("uri", help="the server's")
    parser.add_argument("--graph", help="its name, where the server holds several")
    parser.add_argument("--checkpoint", type=Path, required=True, help="from train_fraud.py")
    parser.add_argument("--host", default="127.0.0.1", help="to listen on; there is no login")
    parser.add_argument("--port", type=int, default=8080, help="0 takes a free one")
    parser.add_argument("--refresh", type=float, default=5, help="seconds between version checks")
    args = parser.parse_args()
    if not 0 < args.refresh <= 86_400:
        parser.error("--refresh is a number of seconds above 0, and at most a day")
    # One small subgraph is scored sooner without a pool of threads.
    torch.set_num_threads(1)
    try:
        data = hopfeed.connect(args.uri, graph=args.graph, timeout=SERVER_TIMEOUT_SECONDS)
        scorer = Scorer(data, args.checkpoint)
        server = ThreadingHTTPServer((args.host, args.port), partial(Handler, scorer))
    except (hopfeed.Error, OSError) as error:
        raise SystemExit(f"error: {error}") from None
    threading.Thread(target=scorer.follow_versions, args=[args.refresh], daemon=True).start()
    print(f"http://{args.host}:{server.server_port}/score", flush=True)
    server.serve_forever()


if __name__ == "__main__":
    main()
