import pytest

from shardpipes.storage.remote import link


@pytest.fixture(autouse=True)
def fetcher_of_its_own():
    """Requests left over for one test's closed server would keep the next test's threads busy."""
    yield
    if link._fetcher:
        link._retire(link._fetcher)


@pytest.fixture
def mapped(monkeypatch):
    """For what holds only of maps, when the suite runs with SHARDPIPES_ACCESS=read."""
    monkeypatch.setenv("SHARDPIPES_ACCESS", "map")
