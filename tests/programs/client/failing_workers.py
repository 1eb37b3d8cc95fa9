"""Three multiprocessing workers: one raises, one exits from a handler, and one ends well."""

import multiprocessing
import sys


def raises():
    raise KeyError("x" * 2000 + " the end")


def exits_from_a_handler():
    try:
        int("one")
    except ValueError:
        sys.exit(1)


for target in raises, exits_from_a_handler, sys.exit:
    worker = multiprocessing.get_context("fork").Process(target=target)
    worker.start()
    worker.join()
