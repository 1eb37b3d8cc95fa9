"""The daemon: clients in, trace files out."""

import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # else importing NumPy starts a thread for each core
