"""The decoder in plain_args.c, which says what makes an event's details plain."""

import numpy as np
from numpy.typing import NDArray

def decode(
    text: bytes,
    starts: NDArray[np.int64],
    stops: NDArray[np.int64],
    special_names: tuple[str, ...],
    numbers: NDArray[np.int32],
    /,
) -> list[bytes]:
    """Returns the plain ones among the details `text[start:stop]`, each as `Details.args`.

    It sets each row's number to their place in that list, counted from 1; or to 0 if the row has no
    details, or -1 if they are not plain. An arg with a special name is not plain.
    """
