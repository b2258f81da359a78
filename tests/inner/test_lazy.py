"""The wrappers of values that are not yet read."""

from shardpipes.core import lazy


def test_the_forwarding_wrapper_forgets_no_method():
    members = {name for name in vars(lazy.Lazy) if not name.startswith("_")}
    assert members <= {*vars(lazy.Wrapper), *vars(lazy.Forwarding)}
