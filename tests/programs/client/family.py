"""Starts a child through a shell, which forks a grandchild. Each marks its generation.

The parent records nothing until its child has, so the daemon meets them in the wrong order.
"""

import os
import subprocess
import sys

import profd
from steering import wait

if sys.argv[1:] == ["child"]:
    profd.mark("child")
    if not os.fork():
        profd.mark("grandchild")
        os._exit(0)
    os.wait()
    print(flush=True)
    sys.stdin.read()
    profd.mark("child")
else:
    command = ["sh", "-c", '"$0" "$1" child; true', sys.executable, __file__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as shell:
        shell.stdout.readline()
        profd.mark("parent")
        wait()
        shell.communicate()
