"""Random names, as a manifest might hold them."""

import os
import random

from shardpipes import DataError
from shardpipes.storage.names import check_name, join_url, split_url


def test_accepted_names_stay_inside():
    rng = random.Random(0)
    pieces = ["..", ".", "/", "\\", "a", "%2e", "%2f", "?", "#", "~", ":", "@"]
    for _ in range(5000):
        try:
            name = check_name("".join(rng.choices(pieces, k=rng.randint(1, 6))), "manifest")
        except DataError:
            continue
        assert os.path.normpath(os.path.join("/set", name)).startswith("/set/")
        url = join_url("http://host/set?key", name)
        assert url.count("?") == 1
        assert split_url(url)[1] == name.rpartition("/")[2]
