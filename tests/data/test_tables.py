import string

import pytest
import torch

from advgeom import AdvgeomError, data
from advgeom.data import sheets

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
    monkeypatch.setattr(sheets, "MAX_BYTES", 10)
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


LONG = "id,kind,a,b\n" + "".join(f"r{i},{'pq'[i % 2]},{i},0.5\n" for i in range(sheets.HEAD_LINES + 50))


def test_a_plain_table_is_not_read_cell_by_cell(read, monkeypatch):
    monkeypatch.delattr(sheets, "parse_numbers")
    table = read(LONG.replace(",q,", ',"q, r",').replace("\n", "\r\n"), label="kind")
    assert table.classes == ("p", "q, r")
    x, y = torch.cat([table.x_train, table.x_test]), torch.cat([table.y_train, table.y_test])
    assert sorted(x[:, 0].tolist()) == list(range(sheets.HEAD_LINES + 50))
    assert torch.equal(x[:, 0] % 2, y.float())


@pytest.mark.parametrize("row", ['r, "q",-7,1', 'r,q,"-7",TRUE', "# the end\nr,q,\N{MINUS SIGN}7,1\n,,,"])
def test_unusual_cells_far_down_are_read(read, row):
    table = read(LONG + row, label="kind")
    assert table.classes == ("p", "q")
    assert [-7, 1] in torch.cat([table.x_train, table.x_test]).tolist()


@pytest.mark.parametrize("row", ["r,q,7,nan", "r,q,7,", "r,,7,1", "r,q,7,1,2", "r,q,7"])
def test_faults_far_down_are_refused_by_line(read, row):
    with pytest.raises(AdvgeomError, match=f"line {sheets.HEAD_LINES + 52},"):
        read(LONG + row, label="kind")


def test_a_rare_class_in_the_first_row_is_no_header(read):
    table = read("1,y\n" + "2,n\n" * sheets.HEAD_LINES + "3,y\n")
    assert len(table.y_train) + len(table.y_test) == sheets.HEAD_LINES + 2


def rows(header, row, count=20):
    return "\n".join([header, *map(row, range(count))])


@pytest.mark.parametrize("name", ["Δt", "é", "µ²", "温度", "°C±", "ÄÖÜßàéîõ", "€"])
def test_valid_utf8_is_read_as_utf8(read, name):
    assert read(f"{name},b,label\n1,2,{name}\n3,4,z\n").features == (name, "b")


def test_labels_that_differ_in_case_are_one_class(read):
    table = read(rows("a,label", lambda i: f"{i},{'Fraud' if i == 0 else ['fraud', 'genuine'][i % 2]}"))
    assert table.classes == ("fraud", "genuine") and "'Fraud' is 'fraud'" in " ".join(table.notes)
    assert torch.equal(table.y_train, table.x_train[:, 0].long() % 2)
    assert len(read(rows("a,label", lambda i: f"{i},{string.ascii_letters[i]}", 52)).classes) == 52


@pytest.mark.parametrize("name", ["id", "ID", "PassengerId", "row_id", "index", "Unnamed: 3"])
@pytest.mark.parametrize("label", ["label", "sold"])
def test_an_identifier_is_dropped_wherever_it_stands(read, name, label):
    table = read(rows(f"a,b,{label},{name}", lambda i: f"{i / 7},{i % 3},{i % 2},{i}"))
    notes = " ".join(table.notes)
    assert table.features == ("a", "b") and repr(name) in notes and repr(label) in notes and "fifth" in notes


def test_features_that_only_sound_like_identifiers_stay(read):
    table = read(rows("paid,store_id,index,label", lambda i: f"{i},{i % 3},{1 + i / 70},{i % 2}"))
    assert table.features == ("paid", "store_id", "index")


@pytest.mark.parametrize(
    ("content", "first"),
    [
        (rows("Survived,Age,Fare,Male", lambda i: f"{i % 2},{20 + i},{i / 4},{i // 10}"), "Survived"),
        (rows("kind,size,legs", lambda i: f"{'pq'[i % 2]},{i / 4},{i % 3}"), "kind"),
        (rows("1,255,0", lambda i: f"{i % 2},{i},0"), "column 1"),
    ],
)
def test_a_first_column_that_may_hold_the_labels_is_asked_about(read, content, first):
    with pytest.raises(AdvgeomError, match=f"ambiguous .* '{first}'"):
        read(content)
    assert len(read(content, label=first).classes) == 2


def test_a_last_column_that_is_named_like_an_outcome_needs_no_question(read):
    assert read(rows("male,age,Outcome", lambda i: f"{i % 2},{20 + i},{i // 10}")).features == ("male", "age")


def test_a_very_wide_table(read):
    table = read("".join(f"{'0.123456,' * 15_000}{i}\n" for i in range(2)))
    assert table.shape == (15_000,) and table.classes == ("0", "1")


@pytest.mark.parametrize(("label", "message"), [("NA", "Give each row a class"), ("total", "are numbers")])
def test_a_stray_word_among_the_labels_is_no_class(read, label, message):
    with pytest.raises(AdvgeomError, match=f"line 5, .*{message}"):
        read(f"a,label\n1,0\n2,1\n3,0\n6,{label}\n")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_symbol_at_the_start_does_not_change_the_encoding(read, encoding):
    for name in ("€é", "$é", "°é"):
        assert read(f"{name},label\n1,0\n2,1\n".encode(encoding)).features == (name,)


def test_a_slip_of_typing_makes_no_new_class(read):
    labels = ["no", "no", "no.", "\N{FULLWIDTH LATIN SMALL LETTER N}o", "yes"]
    assert read(rows("a,label", lambda i: f"{i},{labels[i]}", 5)).classes == ("no", "yes")
