import pytest

from shardpipes.storage.remote import link


def pytest_collection_modifyitems(items):
    """A correct program gets no warning, and recipes and the manual show correct programs."""
    about_torch = "ignore:.*(worker processes|set_vital|through host memory)"
    for item in items:
        if item.path.parent.name == "recipes" or item.path.name == "test_docs.py":
            for rule in (about_torch, "error::UserWarning"):
                item.add_marker(pytest.mark.filterwarnings(rule), append=False)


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


def pytest_make_parametrize_id(val, argname):
    """Compressed bytes may hold the time, and xdist needs the same ids in all its processes."""
    return argname if isinstance(val, bytes) else None
