"""The proxy's metrics: a table in shared memory, which `exposition.py` reports to Prometheus.

Each worker has a `Shard`, with one row for each pair of labels that it has seen. Only that worker
writes to it, so no lock is needed, and any worker can sum the shards:

    shard 0: (chat, qwen) clean=7   (embeddings, bge) clean=2
    shard 1: (chat, qwen) clean=5                                 ->  (chat, qwen) clean=12

A worker that replaces a dead one continues its shard, so no counter is reset. The multiprocess mode
of `prometheus_client` would need a directory, which a killed proxy leaves behind.
"""

import ctypes
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from ..asgi.metrics import OUTCOMES, Metrics
from ..policy.routes import GENERIC_ROUTES, ROUTES, UNKNOWN_ROUTE

NO_MODEL, OTHER_MODEL = "", "other"
GAUGES = ("requests_in_flight", "body_bytes_in_flight")
COUNTERS = (*OUTCOMES, "findings_total", "fallback_requests_total")  # with labels
# The upper bounds of the buckets, in seconds. One more bucket has no bound.
CHECK_BOUNDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5, 10)
REQUEST_BOUNDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
MAX_MODEL_ROWS = 400  # in one shard; after that, a new pair of labels gets `OTHER_MODEL`
_MAX_ROUTE_BYTES, _MAX_MODEL_BYTES = 32, 256
# Each route can always have a row for `NO_MODEL` and one for `OTHER_MODEL`.
_MAX_ROWS = MAX_MODEL_ROWS + 2 * len((*ROUTES, *GENERIC_ROUTES, UNKNOWN_ROUTE))


class Row(ctypes.Structure):
    """The values for one route and model. A histogram has its buckets' counts, then its sum."""

    _fields_ = (
        ("route", ctypes.c_char * _MAX_ROUTE_BYTES),
        ("model", ctypes.c_char * _MAX_MODEL_BYTES),
        *((name, ctypes.c_double) for name in COUNTERS),
        ("check_histogram", ctypes.c_double * (len(CHECK_BOUNDS) + 2)),
        ("request_histogram", ctypes.c_double * (len(REQUEST_BOUNDS) + 2)),
    )

    def get_labels(self) -> tuple[str, str]:
        return self.route.decode(), self.model.decode()


class Shard(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_double) for name in (*GAUGES, "upstream_errors_total")),
        ("row_count", ctypes.c_int64),
        ("rows", Row * _MAX_ROWS),
    )

    def list_rows(self) -> list[Row]:
        return list(self.rows[: self.row_count])

    def reset_gauges(self) -> None:
        """Discounts the requests that were in flight when this shard's worker died."""
        for name in GAUGES:
            setattr(self, name, 0)


@dataclass(slots=True)
class _Request:
    route: str
    get_model: Callable[[], str] = lambda: NO_MODEL
    row: Row | None = None


_current_request = ContextVar[_Request]("current_request")


class ShardMetrics(Metrics):
    """Records in `shard`, with the labels of the enclosing `measure_request`."""

    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._rows = {row.get_labels(): row for row in shard.list_rows()}

    @contextmanager
    def measure_request(self, route: str) -> Iterator[None]:
        """Records the block's duration. `route` must be the `label` of a `Route`."""
        start_time = time.perf_counter()
        with _current_request.set(_Request(route)):
            try:
                yield
            finally:
                seconds = time.perf_counter() - start_time
                _observe_value(self._get_request_row().request_histogram, REQUEST_BOUNDS, seconds)

    def set_model_getter(self, get_model: Callable[[], str]) -> None:
        """`get_model` returns the current request's model label, once the guard has a result."""
        _current_request.get().get_model = get_model

    def add_value(self, series: str, amount: float = 1) -> None:
        if series == "check_seconds_total":
            _observe_value(self._get_request_row().check_histogram, CHECK_BOUNDS, amount)
            return
        target = self._get_request_row() if series in COUNTERS else self._shard
        setattr(target, series, getattr(target, series) + amount)

    def _get_request_row(self) -> Row:
        request = _current_request.get()
        if request.row is None:
            encoded_model = request.get_model().replace("\0", "?").encode(errors="replace")
            model = encoded_model[:_MAX_MODEL_BYTES].decode(errors="ignore")
            request.row = self._find_or_create_row(request.route, model)
        return request.row

    def _find_or_create_row(self, route: str, model: str) -> Row:
        if (route, model) in self._rows:
            return self._rows[route, model]
        shard = self._shard
        if shard.row_count >= MAX_MODEL_ROWS and model not in (NO_MODEL, OTHER_MODEL):
            return self._find_or_create_row(route, OTHER_MODEL)
        row: Row = shard.rows[shard.row_count]
        row.route, row.model = route.encode(), model.encode()
        shard.row_count += 1  # last, so that no other worker reads a row without its labels
        self._rows[route, model] = row
        return row


def _observe_value(
    histogram: ctypes.Array[ctypes.c_double], bounds: tuple[float, ...], value: float
) -> None:
    histogram[bisect_left(bounds, value)] += 1
    histogram[-1] += value
