"""Print what other languages need to use this installation.

  cflags  for the compiler, to find profd.h
  libs    for the linker, to find libprofd now and when the program runs
  nvtx    the library for NVTX_INJECTION64_PATH
  perl    the folder of Profd.pm

examples:
  profctl locate perl
  cc program.c $(profctl locate cflags libs)
  export NVTX_INJECTION64_PATH=$(profctl locate nvtx)
"""

import argparse

from profd.launch.environment import CLIENT, NVTX_LIBRARY

_ANSWERS = {
    "cflags": f"-I{CLIENT / 'include'}",
    "libs": f"-L{CLIENT} -l:libprofd.so.1 -Wl,-rpath,{CLIENT}",
    "nvtx": str(NVTX_LIBRARY),
    "perl": str(CLIENT / "perl"),
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("what", nargs="+", choices=_ANSWERS)


def run(arguments: argparse.Namespace) -> None:
    print(*(_ANSWERS[what] for what in arguments.what))
