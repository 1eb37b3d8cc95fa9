"""A file that appears only once it is whole."""

import contextlib
import gzip
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path

from profd.errors import Error


@contextlib.contextmanager
def draft_of(output: Path) -> Iterator[Path]:
    """The caller renames the draft. It is removed if the caller fails."""
    draft = output.with_name(f".{output.name}.{secrets.token_hex(4)}")
    try:
        yield draft
    except OSError as error:
        raise Error(f"cannot write {output}: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def save(parts: Iterable[bytes], output: Path) -> None:
    """Its name says whether to compress it."""
    with draft_of(output) as draft:
        with gzip.open(draft, "wb") if output.suffix == ".gz" else draft.open("wb") as file:
            file.writelines(parts)
        draft.rename(output)
