"""A thread raises, and the program goes on."""

import threading


def prefetch():
    raise ValueError("bad shard")


thread = threading.Thread(target=prefetch)
thread.start()
thread.join()
