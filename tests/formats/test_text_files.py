"""CSV, TSV and files of lines, as programs, spreadsheets and Windows save them."""

import gzip

import pytest
import torch
from support.cli import run
from support.servers import file_server, s3_options

import shardpipes as sp
from shardpipes.testing import check_laws

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CLEAN = 'id,price,note\n1,1.5,"a ""b""\nc"\n2,-2,é\n'
ROWS = [{"id": 1, "price": 1.5, "note": 'a "b"\nc'}, {"id": 2, "price": -2.0, "note": "é"}]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SHARDPIPES_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))


def saved(name, content):
    with open(name, "wb") as file:
        file.write(content if isinstance(content, bytes) else content.encode())
    return sp.list_shards(name)


SAME = {
    "clean": CLEAN,
    "no last line break": CLEAN[:-1],
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "utf-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "bars": CLEAN.replace(",", "|"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "titles": "Sales,,\nAs of March\n\n# in euros\n" + CLEAN,
    "empty rows": CLEAN.replace("\n2", "\n\n,,\n2") + ",,\n\x1a",
    "empty columns": 'id,price,note,,\n1,1.5,"a ""b""\nc",,\n2,-2,é,,\n',
    "spaces": CLEAN.replace("id,price", " id , price ").replace("1.5", " +1.5 "),
    "spaces after commas": CLEAN.replace(",", ", "),
    "joined": CLEAN.replace("\n2", "\n\ufeffid,price,note\n2"),
    "gzip": gzip.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("form", SAME)
def test_forms_of_csv_give_the_same_rows(form):
    pipe = saved("a.csv", SAME[form]).read_csv()
    assert list(pipe) == ROWS and len(pipe) == 2
    batch = pipe.batch(2).peek()
    assert (batch["id"].dtype, batch["price"].dtype) == (torch.int64, torch.float64)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        ("1,,NA,-3", [1, None, None, -3]),
        ("1e3,.5,2,inf", [1000.0, 0.5, 2.0, float("inf")]),
        ("TRUE,false", [True, False]),
        ("007,12", ["007", "12"]),
        ("1234567890123456789,1", [1234567890123456789, 1]),
        ("99999999999999999999,1", ["99999999999999999999", "1"]),
        ("NA,,DE", ["NA", "", "DE"]),
        ("2024-01-02,3", ["2024-01-02", "3"]),
    ],
)
def test_a_column_has_the_type_that_holds_all_its_cells(cells, values):
    for number, cell in enumerate(cells.split(",")):
        saved(f"{number}.csv", f"n,x\n0,{cell}\n")
    batches = [batch["x"] for batch in sp.list_shards("*.csv").read_csv().batch(1)]
    assert len({getattr(batch, "dtype", list) for batch in batches}) == 1
    found = [row["x"] for row in sp.open_dataset("*.csv")]
    assert found == values and list(map(type, found)) == list(map(type, values))


@pytest.mark.parametrize(
    ("content", "message", "options", "rows"),
    [
        ("1,2\n3,4\n", "line 1.*columns=", {"columns": ["a", "b"]}, [(1, 2), (3, 4)]),
        ("a;b\n1,200;x\n", "decimal=','", {"decimal": ","}, [(1.2, "x")]),
        ("a;b\n1,5;2.5\n", "decimal='.'", {"decimal": "."}, [("1,5", 2.5)]),
        ("a;b\n1.200;x\n", "decimal=','", {"decimal": ","}, [(1200, "x")]),
        ('a,b\n"1,200",x\n', "decimal='.'", {"decimal": "."}, [(1200, "x")]),
        ("a\tb\n1,5\tx\n", "'a': 'str'", {"types": {"a": "str"}}, [("1,5", "x")]),
        ("a,b\né,1".encode("cp1252"), "encoding='cp1252'", {"encoding": "cp1252"}, [("é", 1)]),
        ('a\tb\n1\t"x" y\n', "line 2.*quotes=False", {"quotes": False}, [(1, '"x" y')]),
        ('a\tb\n1\t"x\n2\t5"\n', "line 2.*quotes=False", {"quotes": False}, [(1, '"x'), (2, '5"')]),
        ("a;b|c\n1;2|3\n", "delimiter=", {"delimiter": "|"}, [("1;2", 3)]),
    ],
)
def test_doubt_names_the_option_that_settles_it(content, message, options, rows):
    with pytest.raises(sp.PipeError, match=f"a.csv.*{message}"):
        saved("a.csv", content).read_csv()
    assert [tuple(row.values()) for row in sp.open_dataset("a.csv", **options)] == rows


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1,2\n3,4,5\n6,7\n", "line 3.*has 3 cells"),
        ("a,b\n1,2\n3", "line 3.*has 1 cell"),
        ('"a","b"\n"r1",1,2\n"r2",3,4\n', "line 2.*has 3 cells"),
        ('a,b\n1,"x\n2,y\n', "line 2: unexpected end of data"),
        ("a,a\n1,2\n", "columns of the same name"),
        ("", "has no header"),
        (b"a,b\n\0\0\0", "NUL"),
    ],
)
def test_a_broken_table_is_refused(content, message):
    with pytest.raises(sp.DataError, match=f"a.csv.*{message}"):
        saved("a.csv", content).read_csv()


@pytest.mark.parametrize(
    "row", ["1,200;\u22121,234.5", "1.200;-1.234,5", "1\xa0200;-1\u202f234,5", "1200;-1.2345e3"]
)
def test_numbers_may_have_thousands_separators(row):
    assert list(saved("a.csv", f"n;x\n{row}\n").read_csv()) == [{"n": 1200, "x": -1234.5}]


def test_one_column_may_hold_any_punctuation():
    texts = ["a; b", "c; d", "text", "e|f"]
    assert [row["text"] for row in saved("a.csv", "\n".join(["text", *texts])).read_csv()] == texts


def test_declared_types():
    shards = saved("a.csv", "a,b,c\n007,1,x\n")
    assert list(shards.read_csv(types={"a": "int", "b": "str"})) == [{"a": 7, "b": "1", "c": "x"}]
    with pytest.raises(sp.DataError, match=r"a.csv.*'x'"):
        list(shards.read_csv(types={"c": "float"}))


def test_long_tables_and_cells():
    rows = [(n, "x" * (200_000 if n % 100 == 0 else n % 50)) for n in range(3000)]
    pipe = saved("a.csv", "n,text\n" + "".join(f"{n},{text}\n" for n, text in rows)).read_csv()
    assert sorted(tuple(row.values()) for row in pipe.shuffle_shards().shuffle(500)) == rows


LINES = ["é one", "", "two\rstill two", "three"]
TEXT = "\n".join(LINES)


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        TEXT + "\n",
        "\ufeff" + TEXT.replace("\n", "\r\n") + "\r\n",
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        gzip.compress(TEXT.encode()),
    ],
)
def test_every_line_is_a_sample(content):
    pipe = saved("a.txt", content).read_lines()
    assert list(pipe) == [{"text": line} for line in LINES] and len(pipe) == 4


def test_lines_of_other_systems():
    assert saved("a.txt", "a\rb\r").read_lines().batch(2).peek() == {"text": ["a", "b"]}
    assert len(saved("b.txt", "").read_lines()) == 0
    shards = saved("c.txt", "é".encode("cp1252"))
    with pytest.raises(sp.DataError, match=r"c.txt.*encoding='cp1252'"):
        list(shards.read_lines())
    assert list(shards.read_lines(encoding="cp1252")) == [{"text": "é"}]


@pytest.mark.parametrize(("format", "ending"), [("csv", "csv"), ("lines", "txt")])
def test_the_laws_hold_on_any_storage(tmp_path, format, ending):
    (folder := tmp_path / "bucket" / "data").mkdir(parents=True)
    for part, count in enumerate([7, 0, 30]):
        saved(
            folder / f"{part}.{ending}", "n,m\n" + "".join(f"{n},x{part}\n" for n in range(count))
        )
    (folder / "README.txt").write_text("About\n")
    pipe = sp.list_shards(folder).read(format)
    assert len(pipe) == 37 + 3 * (format == "lines")
    check_laws(pipe.shuffle_shards().shuffle(9).batch(4))
    with file_server(tmp_path) as server:
        remote = sp.open_dataset("s3://bucket/data", storage_options=s3_options(server.url))
        assert list(remote) == list(pipe)


def test_the_commands_take_rows_and_lines():
    saved("a.csv", CLEAN.encode("cp1252"))
    assert "--rows" in run("convert a.csv out --encoding cp1252", 2).err
    run("convert a.csv out --rows --encoding cp1252")
    assert list(sp.open_dataset("out")) == ROWS
    saved("a.txt", TEXT)
    assert "OK: 4 samples" in run("verify a.txt").out and "text" in run("info a.txt --rows").out
    saved("b.csv", "a;b\n1,200;x\n")
    assert "Pass --decimal ',' or --decimal '.'" in run("info b.csv --rows", 2).err
    run("convert b.csv other --rows --decimal ,")
    assert list(sp.open_dataset("other")) == [{"a": 1.2, "b": "x"}]
