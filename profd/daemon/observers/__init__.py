"""Live views of what is being recorded.

The recorder knows each observer only as a BatchObserver (observer.py).

activity      each client's recent ranges, for `profctl top`
awaits        where each asyncio task is waiting, for `profctl stacks`
progress      each client's steps, last progress and death, for the watcher and for metrics
histograms    the durations of ranges, for metrics

The other modules do not see batches.

findings      the watcher's findings, for `status` and for metrics
metrics       serves /metrics to Prometheus; job_metrics adds the metrics about jobs
"""
