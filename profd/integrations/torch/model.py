"""What evaluation.py and inputs.py know of a model and of a call of it."""

from dataclasses import dataclass
from typing import Any

Arguments = tuple[tuple[Any, ...], dict[str, Any]]  # of a call: positional, and by keyword


@dataclass(eq=False)
class Model:
    """A module or a compiled function that is called from outside all others."""

    name: str
    has_parameters: bool = True  # False for a loss or a metric, whose calls say nothing
    is_trained: bool = False  # its last call in training had gradients, and was in training mode
