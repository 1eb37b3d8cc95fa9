"""Step 140 waits 4 s in `renew_lease`. The job uses NumPy, and marks its own steps."""

import time

import numpy as np

import profd


def renew_lease():
    time.sleep(4)


features, weights = np.ones((256, 256)), np.zeros(256)
for step in range(240):
    profd.step(samples=len(features))
    weights -= 1e-6 * features.T @ (features @ weights - 1)
    time.sleep(0.03)  # stands for the GPU
    if step == 140:
        renew_lease()
