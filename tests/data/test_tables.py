import pytest
import torch

from advgeom import AdvgeomError, data
from advgeom.data import tables

VALUES = [[1234.5, -0.25], [2, 0.5], [3, 1e-3], [4, 7]]
PLAIN = "größe,b,class,split\n1234.5,-0.25,é,train\n2,0.5,z,train\n3,1e-3,é,test\n4,7,z,test\n"
FORMS = {
    "plain": PLAIN.encode(),
    "excel": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
    "windows": PLAIN.encode("cp1252"),
    "unicode text": PLAIN.replace(",", "\t").encode("utf-16"),
    "old mac": PLAIN.replace("\n", "\r").encode(),
    "german": PLAIN.replace(",", ";").replace(".", ",").replace("1234", "1.234").encode(),
    "thousands": PLAIN.replace("1234.5", '"1,234.50"').encode(),
    "spaces": PLAIN.replace(",", " , ").replace("-0", "\N{MINUS SIGN}0").encode(),
    "title": f"sep=,\nMy survey,,,\n,,,\n{PLAIN},,,\n\n".encode(),
    "comments": f"# by NumPy, today\n# {PLAIN}".encode(),
    "empty column": PLAIN.replace("\n", ",\n").encode(),
    "index": "".join(f"{i - 1 if i else ''},{line}\n" for i, line in enumerate(PLAIN.splitlines())).encode(),
}


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (tmp_path / "t.CSV").write_bytes(content.encode() if isinstance(content, str) else content)
        return data.load(tmp_path / "t.CSV", **options)

    return read


@pytest.mark.parametrize("form", FORMS)
def test_forms_that_spreadsheets_save(read, form):
    table = read(FORMS[form])
    assert torch.equal(torch.cat([table.x_train, table.x_test]), torch.tensor(VALUES))
    assert (table.features, table.classes, table.y_test.tolist()) == (("größe", "b"), ("z", "é"), [1, 0])


def test_without_a_header_the_last_column_is_the_label_and_every_class_is_tested(read):
    table = read("".join(f"{i},0.5,{i % 5}.0\n" for i in range(25)))
    assert (len(table.y_train), table.y_test.tolist(), table.numbered) == (20, [0, 1, 2, 3, 4], True)
    assert table.x_test.tolist() == [[i, 0.5] for i in range(5)]
    assert len(read("1,y\n3,n\n5,y\n").y_train) == 2


def test_a_coordinate_is_no_label(read):
    assert read("x,y,kind\n1,2,0\n3,4,1\n").features == ("x", "y")


def test_the_label_can_be_named_and_splits_can_be_files(tmp_path):
    (tmp_path / "Train.csv").write_text("Kind,a,b\ncat,1,TRUE\ndog,2,FALSE\n")
    (tmp_path / "test.csv").write_text("Kind,a,b\ndog,3,TRUE\n")
    table = data.load(tmp_path, label="kind")
    assert (table.x_train.tolist(), table.y_test.tolist()) == ([[1, 1], [2, 0]], [1])
    (tmp_path / "test.csv").write_text("Kind,b,a\ndog,3,1\n")
    with pytest.raises(AdvgeomError, match="different columns"):
        data.load(tmp_path, label="kind")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (PLAIN.replace("0.5", ""), "line 3, has nothing under 'b'"),
        (PLAIN.replace("0.5", "NaN"), "line 3, has 'NaN'"),
        (PLAIN.replace("0.5", "red"), "line 3, has 'red'"),
        (PLAIN.replace("z,test", ",test"), "line 5, has nothing under 'class'"),
        (PLAIN.replace("z,test", "z,dev"), "line 5, has 'dev'"),
        ("a,b,y\n1,2,0\n1,2,3,0\n4,5,1\n", "line 3.*stray delimiter"),
        ("a;y\n1.234;0\n2;1\n", "line 2.*decimal or a thousands mark"),
        ("a,b\n1,0.5\n2,0.7\n", "--label"),
        ("a,target,class\n1,0,0\n2,1,1\n", "--label"),
        ("a,b,y\n1,2,\n3,4,\n", "nothing under 'y'"),
        ("a,y\n", "no rows"),
        ("", "not a table"),
    ],
)
def test_doubtful_tables_are_refused_by_line(read, content, message):
    with pytest.raises(AdvgeomError, match=message):
        read(content)


def test_the_size_limit(read, monkeypatch):
    monkeypatch.setattr(tables, "MAX_BYTES", 10)
    with pytest.raises(AdvgeomError, match="limit is"):
        read(PLAIN)


def test_a_header_of_numbers_is_never_taken_for_a_row(read):
    rows = "1,2,ill\n3,4,well\n5,6,ill\n"
    with pytest.raises(AdvgeomError, match="may be a header"):
        read("400,410,diagnosis\n" + rows)
    assert read("400,410,diagnosis\n" + rows, label="diagnosis").classes == ("ill", "well")
    assert read("400,410,diagnosis\n1,2,0\n3,4,1\n").features == ("400", "410")
    assert read(",0,1,2\n0,1,2,0\n1,3,4,1\n").features == ("0", "1")


def test_a_first_row_with_gaps_is_no_title(read):
    with pytest.raises(AdvgeomError, match="line 1, has nothing"):
        read("1,,,4,0\n1,2,3,4,1\n1,2,3,4,0\n")


def test_labels_from_numpy_and_negative_ones_keep_their_order(read):
    table = read("".join(f"1.5e+00,{label:.18e}\n" for label in (-1, -2, 0, 10, 2)))
    assert table.classes == ("-2", "-1", "0", "2", "10")


LONG = "id,kind,a,b\n" + "".join(f"r{i},{'pq'[i % 2]},{i},0.5\n" for i in range(tables.HEAD + 50))


def test_a_plain_table_is_not_read_cell_by_cell(read, monkeypatch):
    monkeypatch.delattr(tables, "_numbers")
    table = read(LONG.replace(",q,", ',"q, r",').replace("\n", "\r\n"), label="kind")
    assert table.classes == ("p", "q, r")
    x, y = torch.cat([table.x_train, table.x_test]), torch.cat([table.y_train, table.y_test])
    assert sorted(x[:, 0].tolist()) == list(range(tables.HEAD + 50))
    assert torch.equal(x[:, 0] % 2, y.float())


@pytest.mark.parametrize("row", ['r, "q",-7,1', 'r,q,"-7",TRUE', "# the end\nr,q,\N{MINUS SIGN}7,1\n,,,"])
def test_unusual_cells_far_down_are_read(read, row):
    table = read(LONG + row, label="kind")
    assert table.classes == ("p", "q")
    assert [-7, 1] in torch.cat([table.x_train, table.x_test]).tolist()


@pytest.mark.parametrize("row", ["r,q,7,nan", "r,q,7,", "r,,7,1", "r,q,7,1,2", "r,q,7"])
def test_faults_far_down_are_refused_by_line(read, row):
    with pytest.raises(AdvgeomError, match=f"line {tables.HEAD + 52},"):
        read(LONG + row, label="kind")


def test_a_rare_class_in_the_first_row_is_no_header(read):
    table = read("1,y\n" + "2,n\n" * tables.HEAD + "3,y\n")
    assert len(table.y_train) + len(table.y_test) == tables.HEAD + 2
