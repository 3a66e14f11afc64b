"""Keeps each thread's last error, for `get_last_error_string`."""

import threading
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")
_last = threading.local()


def get_last_error_string() -> str:
    """This thread's last error from building, executing, or making or destroying a handle."""
    return str(getattr(_last, "message", ""))


def note_error(error: Exception) -> None:
    _last.message = str(error)


def noting_errors(function: Callable[P, R]) -> Callable[P, R]:
    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            note_error(error)
            raise

    return call
