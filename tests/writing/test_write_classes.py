"""Class names travel with a paged dataset."""

import pytest
from support.paged import contents, opened

import shardpipes as sp
from shardpipes.writing import repair


class Pets(list):
    def __init__(self, *classes):
        super().__init__({"x": 0.5, "label": n} for n in range(len(classes)))
        self.classes = list(classes)


def classes(source):
    return opened(source).columns["label"].spec.classes


def test_classes_travel_by_every_route(tmp_path):
    sp.write_paged(Pets("cat", ("dog", "hound"), "é\nf", "cat"), tmp_path / "a")
    names, pipe = ("cat", "dog, hound", "é f", "cat"), sp.list_shards(tmp_path / "a").read_paged()
    sp.write_paged(pipe, tmp_path / "indexed")
    sp.write_paged(pipe.filter(len), tmp_path / "streamed")
    repair(tmp_path / "a", tmp_path / "salvaged")
    assert {classes(folder) for folder in tmp_path.iterdir()} == {names}
    assert opened(tmp_path / "a").columns["x"].spec.classes is None


def test_labels_that_may_have_changed_have_no_names(tmp_path):
    sp.write_paged(pets := Pets("cat", "dog"), tmp_path / "a")
    pipe = sp.list_shards(tmp_path / "a").read_paged()
    sp.write_paged(pipe.map(abs, field="label"), tmp_path / "mapped")
    sp.write_paged(pets, tmp_path / "encoded", encode={"label": abs})
    sp.write_paged(list(pets), tmp_path / "a", overwrite=True)
    assert {classes(folder) for folder in tmp_path.iterdir()} == {None}


def test_names_are_no_part_of_the_identity(tmp_path):
    sp.write_paged(pets := Pets("cat", "dog"), tmp_path / "named")
    sp.write_paged(list(pets), tmp_path / "plain")
    names = {"paged-classes.txt": b"cat\ndog\n"}
    assert contents(tmp_path / "named") == contents(tmp_path / "plain") | names
    assert opened(tmp_path / "named").identity == opened(tmp_path / "plain").identity


def test_appends_must_agree(tmp_path):
    sp.write_paged(Pets("cat", "dog"), tmp_path)
    for more in (Pets("cat", "dog", "eel"), Pets("cat"), list(Pets("?"))):
        sp.write_paged(more, tmp_path, append=True)
        assert classes(tmp_path) == ("cat", "dog", "eel")
    before = contents(tmp_path)
    with pytest.raises(sp.UsageError, match=r"label 1 is 'dog' in .*, but 'eel'"):
        sp.write_paged(Pets("cat", "eel"), tmp_path, append=True)
    assert contents(tmp_path) == before


def test_names_that_cannot_be_checked_or_disagree_are_refused(tmp_path):
    sp.write_paged(list(Pets("?")), tmp_path / "a")
    with pytest.raises(sp.UsageError, match="has no class names"):
        sp.write_paged(Pets("cat"), tmp_path / "a", append=True)
    (tmp_path / "a" / "paged-classes.txt").write_text("cat\n")
    sp.write_paged(Pets("cat"), tmp_path / "a", append=True)
    sp.write_paged(Pets("dog"), tmp_path / "b")
    with pytest.raises(sp.UsageError, match="in different ways"):
        sp.open_dataset([tmp_path / "a", tmp_path / "b"])
