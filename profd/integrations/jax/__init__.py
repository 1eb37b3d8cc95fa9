"""The JAX integration. docs/jax.md is its manual, and compilation.py its one feature.

Under `profctl run`, launch/startup calls `instrument` once the program has imported jax.
"""

from functools import cache

import jax

from profd.client import _hooks
from profd.integrations.jax import compilation
from profd.integrations.patching import Feature, declare_versions


@cache
def instrument() -> None:
    if _hooks.is_enabled():
        declare_versions(jax=jax.__version__)
        feature = Feature("compilation ranges", f"JAX {jax.__version__}")
        feature.attempt(compilation.install, feature)
