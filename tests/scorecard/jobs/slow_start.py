"""Most of the job comes before its first step: 40 s in `load_weights`."""

import time

from tiny import train_step


def load_weights():
    time.sleep(40)


load_weights()
for _ in range(100):
    train_step()
