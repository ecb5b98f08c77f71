"""A `prometheus_client` collector that sums the workers' shards."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from ..asgi.metrics import OUTCOMES
from ..policy.routes import UNKNOWN_ROUTE
from .metrics import CHECK_BOUNDS, GAUGES, NO_MODEL, REQUEST_BOUNDS, Row, Shard

_HIDDEN_MODEL = "hidden"
_LABEL_NAMES = ("route", "model")
_HELP_TEXTS = {
    "requests_total": "Requests, by what the guard did with them.",
    "findings_total": "Control tokens found in requests.",
    "fallback_requests_total": "Requests for a model whose tokens are not known.",
    "upstream_errors_total": "Upstream responses that were missing or truncated.",
    "check_seconds_total": "Time from a complete request body to its result.",
    "check_duration_seconds": "Time from a complete request body to its result.",
    "request_duration_seconds": "Time from a request's headers to the end of its response.",
    "requests_in_flight": "Requests that are being read, checked or answered.",
    "body_bytes_in_flight": "Bytes of request bodies that are buffered.",
}


class ShardCollector(Collector):
    """Reports `shards`. The rows of all models that fail `is_visible` are summed as one model."""

    def __init__(self, shards: Iterable[Shard], is_visible: Callable[[str], bool]) -> None:
        self._shards = list(shards)
        self._rows_by_labels = defaultdict[tuple[str, str], list[Row]](list)
        # Every metric has a series before the first request, so that no query is empty.
        zero_row = Row(UNKNOWN_ROUTE.label.encode(), NO_MODEL.encode())
        for row in zero_row, *(row for shard in self._shards for row in shard.list_rows()):
            route, model = row.get_labels()
            self._rows_by_labels[route, model if is_visible(model) else _HIDDEN_MODEL].append(row)

    def collect(self) -> Iterator[Metric]:
        requests = CounterMetricFamily(
            *_describe_metric("requests_total"), labels=(*_LABEL_NAMES, "outcome")
        )
        for labels, rows in self._rows_by_labels.items():
            for outcome in OUTCOMES:
                requests.add_metric((*labels, outcome), _sum_field(rows, outcome))
        yield requests
        yield self._build_counter("findings_total")
        yield self._build_counter("fallback_requests_total")
        yield self._build_histogram("check_duration_seconds", "check_histogram", CHECK_BOUNDS)
        yield self._build_histogram("request_duration_seconds", "request_histogram", REQUEST_BOUNDS)
        yield CounterMetricFamily(
            *_describe_metric("check_seconds_total"),
            sum(row.check_histogram[-1] for rows in self._rows_by_labels.values() for row in rows),
        )
        error_count = _sum_field(self._shards, "upstream_errors_total")
        yield CounterMetricFamily(*_describe_metric("upstream_errors_total"), error_count)
        for name in GAUGES:
            yield GaugeMetricFamily(*_describe_metric(name), _sum_field(self._shards, name))

    def _build_counter(self, name: str) -> Metric:
        family = CounterMetricFamily(*_describe_metric(name), labels=_LABEL_NAMES)
        for labels, rows in self._rows_by_labels.items():
            family.add_metric(labels, _sum_field(rows, name))
        return family

    def _build_histogram(self, name: str, field: str, bounds: Sequence[float]) -> Metric:
        family = HistogramMetricFamily(*_describe_metric(name), labels=_LABEL_NAMES)
        bound_labels = [*map(floatToGoString, bounds), "+Inf"]
        for labels, rows in self._rows_by_labels.items():
            *counts, total = map(sum, zip(*(getattr(row, field) for row in rows), strict=True))
            buckets = list(zip(bound_labels, accumulate(counts), strict=True))
            family.add_metric(labels, buckets, total)
        return family


def _describe_metric(name: str) -> tuple[str, str]:
    return f"stg_{name}", _HELP_TEXTS[name]


def _sum_field(structures: Iterable[Row | Shard], field: str) -> float:
    return float(sum(getattr(structure, field) for structure in structures))
