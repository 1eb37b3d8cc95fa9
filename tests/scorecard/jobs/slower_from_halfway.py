"""From step 150, each step also spends 15 ms in `log_metrics`: over a third longer."""

import time

from tiny import train_step


def log_metrics():
    time.sleep(0.015)


for step in range(280):
    train_step()
    time.sleep(0.032)  # stands for the GPU
    if step >= 150:
        log_metrics()
