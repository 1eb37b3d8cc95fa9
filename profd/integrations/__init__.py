"""Integrations record what a framework does, with no change to the program that uses it.

They run in the traced program, on top of profd.client. Each one patches its framework through
patching.py, if need be once imports.py has seen a module arrive. compilation.py has the events that
they share.
"""

from profd import client

__path__ += client.built_folders(__name__)
