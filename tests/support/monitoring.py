"""Read the proxy's metrics with the parser of `prometheus_client`."""

import contextlib

from prometheus_client.parser import text_string_to_metric_families

from support.servers import open_connection


class Scrape:
    def __init__(self, text):
        self.text = text
        families = text_string_to_metric_families(text)
        self.samples = [sample for family in families for sample in family.samples]

    def sum_samples(self, name, **labels):
        """Returns the sum of the series of `stg_{name}` that have `labels`. One must exist."""
        samples = [sample for sample in self.samples if sample.name == f"stg_{name}"]
        assert samples, name
        return sum(sample.value for sample in samples if sample.labels.items() >= labels.items())

    def get_label_values(self, label):
        return {sample.labels[label] for sample in self.samples if label in sample.labels}


def fetch_metrics(url, headers=None):
    with contextlib.closing(open_connection(url)) as connection:
        connection.request("GET", "/_stg/metrics", headers=headers or {})
        return Scrape(connection.getresponse().read().decode())
