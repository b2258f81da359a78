"""Pad on the fields of language models."""

import numpy as np
import pytest

import shardpipes as sp


def listed(batch):
    return {name: values.tolist() for name, values in batch.items() if "_length" not in name}


@pytest.mark.parametrize("form", [list, np.array, lambda ids: np.array(ids, "uint16")])
@pytest.mark.parametrize("value", [9, {"input_ids": 9}])
def test_padding_is_masked_and_has_no_label(form, value):
    names = ["input_ids", "labels", "completion_mask"]
    samples = [{name: form([1] * n) for name in names} for n in (3, 1)]
    assert listed(sp.Pad(value=value)(samples)) == {
        "input_ids": [[1, 1, 1], [1, 9, 9]],
        "labels": [[1, 1, 1], [1, -100, -100]],
        "completion_mask": [[1, 1, 1], [1, 0, 0]],
        "attention_mask": [[1, 1, 1], [1, 0, 0]],
    }


def test_padding_may_come_first():
    samples = [{"chosen_input_ids": ids, "labels": ids} for ids in ([5, 6, 7], [], [8])]
    assert listed(sp.Pad(side="left", multiple=4, value={"labels": -1})(samples)) == {
        "chosen_input_ids": [[0, 5, 6, 7], [0, 0, 0, 0], [0, 0, 0, 8]],
        "labels": [[-1, 5, 6, 7], [-1] * 4, [-1, -1, -1, 8]],
        "chosen_attention_mask": [[0, 1, 1, 1], [0] * 4, [0, 0, 0, 1]],
    }


def test_a_stored_mask_stays_and_float_labels_get_the_value():
    samples = [
        {"input_ids": [1] * n, "attention_mask": [0] + [1] * (n - 1), "labels": [0.5] * n}
        for n in (3, 2)
    ]
    batch = listed(sp.Pad(value=7)(samples))
    assert batch["attention_mask"] == [[0, 1, 1], [0, 1, 0]] and batch["labels"][1][2] == 7


def test_only_packed_rows_get_no_mask():
    plain = [{"input_ids": [1] * n, "position_ids": list(range(n))} for n in (3, 1)]
    assert "attention_mask" in sp.Pad()(plain)
    assert "attention_mask" not in sp.Pad()([*plain, {**plain[0], "position_ids": [0, 1, 0]}])
