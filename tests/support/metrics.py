"""Reads a daemon's /metrics with Prometheus's own parser."""

import socket
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def scrape(port):
    """Returns all the samples that the daemon on this port serves."""
    with without_proxy.open(f"http://127.0.0.1:{port}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    return [sample for family in families for sample in family.samples]


def values(samples, metric, **labels):
    """Returns the values of a metric's samples that have these labels."""
    return [s.value for s in samples if s.name == metric and s.labels.items() >= labels.items()]
