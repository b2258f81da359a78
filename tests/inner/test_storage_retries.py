"""Outages of minutes, on a clock that the fetcher's process could not be given."""

from types import SimpleNamespace

import pytest

from shardpipes import PipeError
from shardpipes.storage.remote import retry


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    clock.monotonic = lambda: clock.now
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(retry, "time", clock)
    return clock


def test_steady_throttling_is_reported_every_30_seconds(clock, caplog):
    def attempt():
        if clock.now == began:
            raise retry.Unavailable("slow down", wait=3)

    while (began := clock.now) < 60:
        retry.retried(attempt, "s3://throttled/data", b"")
    assert caplog.text.count("is unavailable") == caplog.text.count("answers again") == 2


@pytest.mark.parametrize(
    ("known", "outage", "given_up"), [(True, 595, None), (True, 9999, 600), (False, 9999, 60)]
)
def test_ten_minutes_of_outage_are_ridden_out(clock, caplog, known, outage, given_up):
    url = f"http://127.0.0.1:{outage + known}/data?sig=hush"

    def attempt():
        if clock.now < outage:
            raise retry.Unavailable("no answer", absent=not known)
        return "bytes"

    if given_up:
        for _ in range(2):  # a request that had to queue behind the first does not wait anew
            with pytest.raises(PipeError, match=f"no answer.* for {given_up} s"):
                retry.retried(attempt, url, b"")
    else:
        assert retry.retried(attempt, url, b"") == "bytes"
        assert "answers again" in caplog.messages[-1]
        assert 10 < len(caplog.messages) < 25
    assert "/data is unavailable (no answer)" in caplog.text and "hush" not in caplog.text
