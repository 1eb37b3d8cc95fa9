"""At step 120, `flush_statistics` takes a lock that its caller holds.

The job marks its own steps and ranges, and every range has an ordinary arg named `error`.
"""

import threading
import time

import profd

lock = threading.Lock()


def flush_statistics():
    print("flushing", flush=True)
    with lock:
        pass


for step in range(500):
    profd.step()
    with profd.range("solve", args={"error": 1 / (step + 1)}), lock:
        time.sleep(0.02)
        if step == 120:
            flush_statistics()
