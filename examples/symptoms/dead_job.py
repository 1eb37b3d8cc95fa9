"""A job that dies of one bad record in its data. See docs/troubleshooting.md.

Run it with: profctl run -- python dead_job.py
"""

import time

import profd

RECORDS = [{"label": 1}] * 12 + [{"lable": 0}]


def parse(record):
    return record["label"]


for record in RECORDS:
    profd.step()
    with profd.range("parse"):
        parse(record)
    with profd.range("forward"):
        time.sleep(0.05)
