"""Retries requests during outages and rate limits. Only the fetcher process imports this."""

import logging
import math
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TypeVar

from ...errors import PipeError
from ..names import origin_of, redact
from .objects import options_of

T = TypeVar("T")

_PATIENCE = timedelta(minutes=10)
_BACKOFF = {"init_backoff": timedelta(seconds=0.1), "max_backoff": timedelta(seconds=10), "base": 2}
_FIRST_CONTACT = 60.0  # seconds for a server that has never answered: its address may be wrong
_FIRST_REPORT, _NEXT_REPORT = 3.0, 30.0
_STALE = 120.0  # seconds without a failed request after which an outage counts as over

_log = logging.getLogger("shardpipes")


class Unavailable(Exception):
    """A temporary failure, which is worth a retry.

    `wait` is how many seconds the server asked us to wait. `absent` means that its name is unknown,
    or that nothing listens at its address.
    """

    def __init__(self, cause: str, *, absent: bool = False, wait: float = 0.0) -> None:
        super().__init__(cause)
        self.absent, self.wait = absent, wait


def is_temporary(status: int) -> bool:
    return status in (408, 429) or (status >= 500 and status != 501)


@dataclass
class _Outage:
    """One server's outage. Its threads share this, so that they report and give up together."""

    since: float = field(default_factory=time.monotonic)
    last_try: float = 0.0
    reported: bool = False


_outages: dict[str, _Outage] = {}
_resting: dict[str, float] = {}
_reported: dict[str, float] = {}  # kept across outages, since a throttled server has many
_known: set[str] = set()


def trust(url: str) -> None:
    """Note that the server of `url` exists, so that its silence counts as an outage."""
    _known.add(origin_of(url))


def retried(attempt: Callable[[], T], url: str, options: bytes) -> T:
    """Call `attempt`, and retry while it raises `Unavailable`, as `retry_config` allows."""
    config = options_of(options).get("retry_config", {})
    server, tries, first_fault = origin_of(url), 0, math.inf
    backoff = {**_BACKOFF, **config.get("backoff", {})}
    step = backoff["init_backoff"].total_seconds()
    patience = config.get("retry_timeout", _PATIENCE).total_seconds()
    while True:
        if (rest := _resting.get(server, 0.0) - time.monotonic()) > 0:
            time.sleep(rest)
        try:
            result = attempt()
            break
        except Unavailable as error:
            fault = error
        now, tries = time.monotonic(), tries + 1
        outage = _outages.get(server)
        if outage is None or now > outage.last_try + _STALE:
            outage = _outages[server] = _Outage(now)
        first_fault = min(first_fault, outage.since)
        if not fault.absent:
            _known.add(server)
        limit = patience if server in _known or config else _FIRST_CONTACT
        left = first_fault + limit - now
        wait = max(fault.wait, min(left, step * random.uniform(0.5, 1)))
        outage.last_try = max(outage.last_try, now + wait)
        if tries > config.get("max_retries", math.inf) or left <= 0 or wait > left:
            asked = f", and the server asks to wait {fault.wait:.0f} s" if fault.wait else ""
            raise PipeError(
                f"{redact(url)}: the request failed ({fault}) for {now - first_fault:.0f} s{asked}."
                " Check the address, region and network, or wait longer with storage_options="
                "{'retry_config': {'retry_timeout': timedelta(hours=1)}}."
            )
        quiet = now - _reported.get(server, -math.inf)
        if now + wait - first_fault >= _FIRST_REPORT and quiet >= _NEXT_REPORT:
            outage.reported, _reported[server] = True, now
            message = "shardpipes: %s is unavailable (%s). Next try in %.0f s; giving up in %.0f s."
            _log.warning(message, redact(url), fault, wait, left)
        if fault.wait:
            _resting[server] = now + fault.wait
        time.sleep(wait)
        step = min(step * backoff["base"], backoff["max_backoff"].total_seconds())
    _known.add(server)
    if (outage := _outages.pop(server, None)) and outage.reported:
        seconds = time.monotonic() - outage.since
        _log.warning("shardpipes: %s answers again, after %.0f s.", server, seconds)
    return result
