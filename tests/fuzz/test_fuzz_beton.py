import numpy as np
import pytest
from support.peer_writers import SCALE, cap_memory, make_beton, mutated, replace
from support.reading import shards_of

from shardpipes import DataError

pytestmark = pytest.mark.fuzz
memory_cap = pytest.fixture(cap_memory, autouse=True)

FIELDS = [24 + 1041 * field + n for field in range(5) for n in range(3)]
ARRAY = 24 + 4 * 1041 + 17
REGIONS = {
    "header": range(24),
    "fields": [*FIELDS, *range(ARRAY, ARRAY + 24), *range(ARRAY + 256, ARRAY + 277)],
    "rows": range(24 + 5 * 1041, 24 + 5 * 1041 + 12 * 64),
    "allocations": range(-12 * 4 * 24, 0),
}


@pytest.mark.parametrize("region", REGIONS)
def test_damage_gives_samples_or_a_data_error(region, tmp_path):
    """The format has no checksums, so a changed value cannot be told from a true one."""
    rng, path = np.random.default_rng(0), make_beton(tmp_path / "a.beton", range(12))
    data, refused = path.read_bytes(), 0
    for _ in range(60 * SCALE):
        replace(path, mutated(data, rng, np.array(REGIONS[region]) % len(data)))
        try:
            list(shards_of(path).read_beton())
        except DataError as error:
            assert "a.beton" in str(error)
            refused += 1
    assert 0 < refused < 60 * SCALE
