"""Sends the server's log to standard error."""

import errno
import logging
import time

from taut.serve import request_log

REPEAT_INTERVAL_SECONDS = 10
DESCRIPTOR_ERRORS = (errno.EMFILE, errno.ENFILE)


class RateLimitFilter(logging.Filter):
    """Passes one record from each line of code in an interval. Without descriptors, asyncio logs every accept()."""

    def __init__(self) -> None:
        super().__init__()
        self._next_times: dict[tuple[str, int], float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if record.name == request_log.logger.name:
            return True
        key, now = (record.pathname, record.lineno), time.monotonic()
        if now < self._next_times.get(key, now):
            return False
        self._next_times[key] = now + REPEAT_INTERVAL_SECONDS
        if record.exc_info and isinstance(error := record.exc_info[1], OSError) and error.errno in DESCRIPTOR_ERRORS:
            record.msg, record.args, record.exc_info = "out of system resources: %s; raise `ulimit -n`", (error,), None
        return True


def configure_logging(*, logs_requests: bool) -> None:
    handler = logging.StreamHandler()
    handler.addFilter(RateLimitFilter())
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%dT%H:%M:%S%z", handlers=[handler], force=True)
    request_log.logger.setLevel(logging.INFO if logs_requests else logging.WARNING)
