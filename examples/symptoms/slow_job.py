"""A job whose steps become slower partway through. See docs/troubleshooting.md.

Run it with: profctl run -- python slow_job.py
"""

import time

import profd


def log_metrics():
    """Stands for a call to a slow server."""
    time.sleep(0.3)


for step in range(45):
    profd.step()
    with profd.range("forward"):
        time.sleep(0.05)
    if step >= 30:
        with profd.range("log metrics"):
            log_metrics()
