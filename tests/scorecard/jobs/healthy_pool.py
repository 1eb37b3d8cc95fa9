"""Nothing is planted. A pool replaces its workers now and then, and ends them when it is done."""

import hashlib
import multiprocessing
import time


def fingerprint(shard):
    time.sleep(0.3)
    return hashlib.sha256(bytes([shard]) * 1_000_000).hexdigest()


with multiprocessing.get_context("fork").Pool(3, maxtasksperchild=8) as pool:
    print(len(set(pool.map(fingerprint, range(80), 1))), "distinct shards")
