"""Keeps keys and prompts out of the log, whichever library reports an error.

An exception's message may quote its input, as an HTTP parser quotes a bad header. So may a library's log message. The
log therefore gets the type and the place of each error, and only the messages that cannot hold a client's text.
"""

import logging
import os
import sys
import threading
import traceback
from typing import Any

from baton_shared.errors import StartupError

OWN_PACKAGES = ("baton_shared", "baton_router", "baton_worker", "baton_deploy")
# These libraries are given files and tensors, but never a request, and an operator needs what they say.
_TRUSTED_LOGGERS = (*OWN_PACKAGES, "huggingface_hub", "torch", "transformers")

log = logging.getLogger(__name__)


def describe_error(error: BaseException) -> str:
    """The tracebacks of an exception and of its causes, as Python prints them, but without their messages."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    return "\nThat led to:\n".join(map(_describe_one, reversed(chain)))


def censor_log_records() -> None:
    """Censor each record as it is made, which also covers the libraries that have handlers of their own."""
    logging.setLogRecordFactory(_make_record)


def censor_uncaught_errors() -> None:
    """Send what Python would print by itself through the log.

    Call this once a member is ready for requests. Until then no message can quote one, and any may explain a failure.
    """
    logging.captureWarnings(True)
    sys.excepthook = lambda _kind, error, _traceback: log.error("The process failed", exc_info=error)
    threading.excepthook = lambda failure: log.error("A thread failed", exc_info=failure.exc_value)
    sys.unraisablehook = lambda failure: log.error("A clean-up failed", exc_info=failure.exc_value)


def _make_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
    record = logging.LogRecord(*args, **kwargs)
    if (record.name or "").partition(".")[0] not in _TRUSTED_LOGGERS:
        # A message that has arguments is a format, which is the library's own text. Any other may be filled in already.
        text = str(record.msg).replace("%r", "%s").replace("%s", "...") if record.args else "(message withheld)"
        record.msg, record.args = f"{record.name}, {record.filename} line {record.lineno}: {text}", None
    if record.exc_info and (error := record.exc_info[1]):
        record.exc_info, record.exc_text = None, describe_error(error)
    return record


def _describe_one(error: BaseException) -> str:
    parts = ["Traceback (most recent call last):\n", *traceback.format_tb(error.__traceback__), type(error).__name__]
    if isinstance(error, OSError) and isinstance(error.errno, int):
        parts.append(f": {os.strerror(error.errno)}")
    elif isinstance(error, StartupError) or type(error).__module__.partition(".")[0] == "torch":
        parts.append(f": {error}")  # torch's own types report a device's faults, such as a lack of memory
    elif isinstance(error, BaseExceptionGroup):
        parts += [f"\nIt holds:\n{_describe_one(each)}" for each in error.exceptions]
    return "".join(parts)
