"""Records the exception that ends a multiprocessing worker, which never reaches sys.excepthook."""

import contextlib
import functools
from multiprocessing.process import BaseProcess

from profd.client import uncaught

_IS_PROFD_WRAPPER = True  # stacks and call sites skip this file's frames


def _fatal_error(error: BaseException) -> BaseException | None:
    """torch.multiprocessing.spawn catches its worker's exception, and then calls sys.exit(1)."""
    if isinstance(error, SystemExit):
        return error.__context__ if error.code else None
    return error if isinstance(error, Exception) else None


def instrument() -> None:
    original = BaseProcess.run

    @functools.wraps(original)
    def run(self: BaseProcess) -> None:
        try:
            original(self)
        except BaseException as error:
            if error.__traceback__:  # so that the program prints what it would without profd
                error.__traceback__ = error.__traceback__.tb_next
            if fatal := _fatal_error(error):
                with contextlib.suppress(Exception):
                    uncaught.record(None, type(fatal), fatal, None)
            raise

    BaseProcess.run = run  # type: ignore[method-assign]
