"""After step 60, the job dies of SIGSEGV in `fused_op`."""

import ctypes

from tiny import train_step


def fused_op():
    ctypes.string_at(8)


for step in range(100):
    train_step()
    if step == 60:
        fused_op()
