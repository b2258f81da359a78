"""Whether two samples come from one distribution."""

from collections import Counter

import numpy as np
from scipy import stats


def assert_alike(ours, theirs):
    for one, other in zip(np.transpose(ours), np.transpose(theirs), strict=True):
        assert stats.ks_2samp(one, other, method="asymp").pvalue > 1e-3


def assert_as_often(ours, theirs):
    counts = Counter(ours), Counter(theirs)
    table = [[count[value] for value in counts[0] | counts[1]] for count in counts]
    assert stats.chi2_contingency(table).pvalue > 1e-3
