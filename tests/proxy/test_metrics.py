"""The table of metrics, read through the collector and the parser of `prometheus_client`."""

import pytest
from prometheus_client import generate_latest

from special_token_guard.policy.routes import ROUTES
from special_token_guard.proxy.exposition import ShardCollector
from special_token_guard.proxy.metrics import MAX_MODEL_ROWS, Shard, ShardMetrics
from support.monitoring import Scrape


def record_request(metrics, model, route="chat", check_seconds=0.001):
    with metrics.measure_request(route):
        metrics.set_model_getter(lambda: model)
        metrics.add_value("check_seconds_total", check_seconds)
        metrics.add_value("clean")


def scrape_shards(*shards):
    return Scrape(generate_latest(ShardCollector(shards, lambda model: True)).decode())


@pytest.mark.parametrize(
    "name",
    [
        "requests_total",
        "findings_total",
        "fallback_requests_total",
        "upstream_errors_total",
        "check_seconds_total",
        "requests_in_flight",
        "body_bytes_in_flight",
        "check_duration_seconds_count",
        "request_duration_seconds_count",
    ],
)
def test_each_documented_metric_is_zero_before_the_first_request(name):
    assert scrape_shards(Shard()).sum_samples(name) == 0


def test_histograms_are_cumulative_and_summed_over_workers_and_restarts():
    first, second = Shard(), Shard()
    for shard, seconds in (first, 0.001), (second, 0.002), (first, 60):
        record_request(ShardMetrics(shard), "m", check_seconds=seconds)
    scrape = scrape_shards(first, second)
    counts = [
        scrape.sum_samples("check_duration_seconds_bucket", model="m", le=bound)
        for bound in ("0.0005", "0.001", "0.0025", "10.0", "+Inf")
    ]
    assert (counts, first.row_count) == ([0, 1, 2, 2, 3], 1)
    assert scrape.sum_samples("check_duration_seconds_sum") == pytest.approx(60.003)
    assert scrape.sum_samples("check_seconds_total") == pytest.approx(60.003)


def test_models_beyond_the_limit_are_counted_as_other_on_every_route():
    metrics = ShardMetrics(shard := Shard())
    for index in range(MAX_MODEL_ROWS):
        record_request(metrics, f"m{index}")
    for route in ROUTES:
        for model in "", "late", "later":
            record_request(metrics, model, route.label)
    record_request(metrics, "m0")
    counts = {row.get_labels(): row.clean for row in shard.list_rows()}
    assert len(counts) == MAX_MODEL_ROWS + 2 * len(ROUTES) and counts["chat", "m0"] == 2
    assert {counts[route.label, "other"] for route in ROUTES} == {2}


@pytest.mark.parametrize(
    ("name", "label"),
    [('a"} 1\nb\\', 'a"} 1\nb\\'), ("a\0b\ud800", "a?b?"), ("a" + "é" * 200, "a" + "é" * 127)],
    ids=["syntax", "unencodable", "long"],
)
def test_any_model_name_is_one_valid_label(name, label):
    record_request(ShardMetrics(shard := Shard()), name)
    assert scrape_shards(shard).sum_samples("requests_total", model=label) == 1
