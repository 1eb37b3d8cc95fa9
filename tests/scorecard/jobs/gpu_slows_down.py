"""At step 150 the GPU's clock falls from 1,980 MHz to 1,200, and steps take 65% longer.

The GPU is the stand-in driver of tests/nvml, which this job tells what to report.
"""

import os
import time
from pathlib import Path

import profd


def set_gpu(megahertz):
    draft = Path("nvml.draft")
    draft.write_text(f"process:{os.getpid()} 0 1e10\nutilization 0 98\nsm_clock 0 {megahertz}\n")
    draft.replace(os.environ["NVML_STANDIN"])


def run_kernels(megahertz):
    time.sleep(0.04 * 1980 / megahertz)


with open("nvidiactl", "w"):  # a process that uses a GPU holds a file of this name
    set_gpu(megahertz := 1980)
    for step in range(250):
        profd.step()
        if step == 150:
            set_gpu(megahertz := 1200)
        run_kernels(megahertz)
