"""DataFrames and Parquet files: reading them, encoding them without loss, and matching them to models."""

import numpy as np
import pandas as pd
import pytest
import torch

import advgeom as ag
from advgeom import AdvgeomError, data
from advgeom.data.survey import survey
from advgeom.data.table_inputs import encoded_reference, read_inputs
from advgeom.data.table_models import for_schema
from advgeom.loading.data_matching import match_data, settle_limits
from advgeom.models.classifier import open_classifier

N = 60
RANDOM = np.random.default_rng(0)
ROWS = np.arange(N)
GAPS = ROWS % 7 == 3
WORDS = pd.Series(np.array(["vet", "cook", "<b>"])[ROWS % 3])
EVERY_TYPE = pd.DataFrame(
    {
        "float64": RANDOM.normal(size=N),
        "float32": RANDOM.normal(size=N).astype(np.float32),
        "gaps": np.where(GAPS, np.nan, ROWS / 7),
        "past float32": 2**40 + ROWS,
        "past float64": 2**62 + ROWS,
        "uint8": ROWS.astype(np.uint8),
        "bool": ROWS % 5 == 0,
        "Int64": pd.Series(ROWS, dtype="Int64").mask(GAPS),
        "large Int64": pd.Series(2**62 + ROWS, dtype="Int64").mask(GAPS),
        "Float64": pd.Series(ROWS / 3, dtype="Float64").mask(GAPS),
        "boolean": pd.Series(ROWS % 2 == 0, dtype="boolean").mask(GAPS),
        "text": WORDS.mask(GAPS),
        "string": WORDS.astype("string").mask(GAPS),
        "object": pd.Series(np.where(GAPS, None, WORDS), dtype=object),
        "object bool": pd.Series(ROWS % 2 == 0, dtype=object).mask(GAPS),
        "category": pd.Categorical(WORDS.mask(GAPS), ["vet", "unused", "cook", "<b>"], ordered=True),
        "number category": pd.Categorical(10 * (ROWS % 4)),
        "intervals": pd.cut(ROWS, [-1, 20, 60]),
        "all missing": np.full(N, np.nan),
    }
)
PEOPLE = pd.DataFrame(
    {"income": 2**24 + 3 * ROWS + 1, "job": WORDS, "rate": np.where(GAPS, np.nan, RANDOM.random(N))}
).set_axis([f"p{row}" for row in ROWS])
LABELS = pd.Series(np.where(ROWS < 30, "no", "yes"), PEOPLE.index)


class Recorder:
    """An estimator that keeps the last table that it was given."""

    def __init__(self, columns, classes=("yes", "no")):
        self.feature_names_in_, self.classes_ = np.array(columns, object), np.array(classes)

    def predict(self, frame):
        assert list(frame) == list(self.feature_names_in_)
        self.seen = frame
        return self.classes_[(frame["income"].to_numpy() < 2**24 + 90).astype(int)]


def predicted(matched):
    with open_classifier(matched.models[0], matched.data.x_test) as classifier:
        return classifier.predict(matched.data.x_test)


def received(matched):
    """Run the matched model on the test inputs, and give what the estimator received."""
    assert torch.equal(predicted(matched), matched.data.y_test)
    return matched.models[0].model.seen


def test_every_type_comes_back_exactly_also_from_a_stored_schema(tmp_path):
    schema, (x,) = survey([EVERY_TYPE])
    stored = ag.load(schema.save(tmp_path / "schema.safetensors"))
    pd.testing.assert_frame_equal(stored.decode(x), EVERY_TYPE, check_exact=True)
    torch.testing.assert_close(stored.encode(EVERY_TYPE.iloc[:, ::-1]), x, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(x.isnan(), torch.tensor(EVERY_TYPE.isna().to_numpy()))


def test_arrow_types_come_back_too():
    pytest.importorskip("pyarrow")
    frame = EVERY_TYPE[["gaps", "Int64", "boolean", "text"]].convert_dtypes(dtype_backend="pyarrow")
    schema, (x,) = survey([frame])
    pd.testing.assert_frame_equal(schema.decode(x), frame, check_exact=True)


def test_a_value_that_its_type_cannot_hold_is_never_cut():
    schema, _ = survey([EVERY_TYPE[["uint8", "bool", "Int64"]]])
    assert schema.decode([[300, 0.5, 2.5]]).to_numpy().tolist() == [[300, 0.5, 2.5]]


def test_splits_with_different_categories_keep_the_categorical_type():
    train, test = (pd.DataFrame({"job": pd.Categorical(words)}) for words in (["b", "c"], ["a", "b"]))
    schema, (_, x) = survey([train, test])
    decoded = schema.decode(x)["job"]
    assert decoded.tolist() == ["a", "b"] and decoded.cat.categories.tolist() == ["b", "c", "a"]


WHOLE = PEOPLE.assign(paid=LABELS)
TRAIN, TEST = WHOLE[ROWS % 5 != 0], WHOLE[ROWS % 5 == 0]
FORMS = {
    "series": (PEOPLE, LABELS),
    "array": (PEOPLE, LABELS.to_numpy()),
    "list": [PEOPLE, LABELS.tolist()],
    "categorical": (PEOPLE, LABELS.astype("category")),
    "one column": (PEOPLE, LABELS.to_frame()),
    "name": (WHOLE, "paid"),
    "whole": WHOLE,
    "two frames": (TRAIN, TEST),
    "pairs": ((TRAIN, "paid"), (TEST.iloc[:, ::-1], "paid")),
    "four": (TRAIN.drop(columns="paid"), TRAIN["paid"], TEST.drop(columns="paid"), TEST["paid"]),
}


@pytest.mark.parametrize("form", FORMS)
def test_an_estimator_receives_the_users_rows_in_its_own_order(form):
    columns = ["rate", "job", "income"]
    matched = match_data([Recorder(columns)], FORMS[form])
    pd.testing.assert_frame_equal(received(matched), TEST[columns].reset_index(drop=True), check_exact=True)
    assert matched.data.classes == ("yes", "no")
    assert matched.data.origins() == [f"index {label}" for label in TEST.index]


@pytest.mark.parametrize("file", ["t.csv", "t.parquet"])
def test_files_reach_an_estimator_as_pandas_reads_them(tmp_path, file):
    frame = pd.concat([WHOLE["paid"], PEOPLE], axis=1).assign(
        customer_id=ROWS + 100, day=pd.Timestamp(2020, 1, 1)
    )
    if file == "t.csv":
        frame.to_csv(tmp_path / file, index=False)
        frame = pd.read_csv(tmp_path / file)
    else:
        pytest.importorskip("pyarrow")
        frame.to_parquet(tmp_path / file)
    matched = match_data([Recorder(list(PEOPLE))], tmp_path / file, label="paid")
    expected = frame[list(PEOPLE)][::5].reset_index(drop=True)
    pd.testing.assert_frame_equal(received(matched), expected, check_exact=True)
    place = "line 7" if file == "t.csv" else "index p5"
    assert matched.data.origins("test", [1]) == [f"{file}, {place} (customer_id 105)"]
    assert "not fitted on are not used as features: 'day'" in " ".join(matched.data.notes)


def test_loaded_data_is_float32_but_an_estimator_still_gets_exact_values():
    loaded = data.load((PEOPLE, LABELS))
    assert loaded.x_test.dtype == torch.float32
    matched = match_data([Recorder(["income"])], loaded)
    assert received(matched)["income"].tolist() == TEST["income"].tolist()
    assert matched.data.features == ("income",) and "'job', 'rate'" in " ".join(matched.data.notes)


def test_inputs_that_were_changed_after_loading_stay_changed():
    loaded = data.load((pd.DataFrame({"a": ROWS, "b": ROWS % 2}), ROWS % 2))
    loaded.x_train.div_(64), loaded.x_test.div_(64)
    matched = match_data([torch.nn.Linear(2, 2)], loaded).data
    assert torch.equal(matched.x_test, loaded.x_test) and matched.schema.entries[0].kind == "continuous"


def test_an_identifier_that_the_estimator_was_fitted_on_is_kept(tmp_path):
    WHOLE.assign(id=ROWS)[["paid", "id", "income"]].to_csv(tmp_path / "t.csv", index=False)
    assert match_data([Recorder(["id", "income"])], tmp_path / "t.csv").data.features == ("id", "income")


def test_a_missing_column_or_a_foreign_class_is_named():
    with pytest.raises(AdvgeomError, match=r"fitted on 'rates'.*Did you mean 'rate'"):
        match_data([Recorder(["income", "rates"])], (PEOPLE, LABELS))
    with pytest.raises(AdvgeomError, match="'maybe' is not among"):
        match_data([Recorder(["income"])], (PEOPLE, LABELS.replace("no", "maybe")))
    with pytest.raises(AdvgeomError, match="has the class '1'"):
        match_data([Recorder(["income"], classes=(0, 2))], (PEOPLE, ROWS % 2))


@pytest.mark.parametrize("classes", [(1, 2), (-1, 1), ("b", "a"), (False, True), (True, False), (1.0, 5.0)])
def test_labels_are_numbered_as_the_estimators_classes(classes):
    model, frame = Recorder(["income"], classes), PEOPLE[["income"]]
    labels = model.predict(frame)
    for x in (frame,) if classes[0] is True else (frame, frame.to_numpy(float)):  # In arrays, True is 1.
        matched = match_data([model], (x, labels))
        assert torch.equal(predicted(matched), matched.data.y_test)


LINEAR = torch.nn.Linear(2, 2)


@pytest.mark.parametrize("model", [LINEAR, lambda x: LINEAR(x)])
@pytest.mark.parametrize(
    ("column", "message"),
    [("job", "index p2 has '<b>' under 'job'"), ("rate", "index p3 has no value under 'rate'")],
)
def test_a_pytorch_model_is_not_given_text_or_gaps(model, column, message):
    with pytest.raises(AdvgeomError, match=message):
        match_data([model], (PEOPLE[["income", column]], LABELS))


def test_a_pytorch_model_gets_the_values_of_a_categorical_in_its_own_precision():
    frame = EVERY_TYPE[["number category", "float64"]]
    for model, dtype in ((LINEAR, torch.float32), (torch.nn.Linear(2, 2).double(), torch.float64)):
        x = read_inputs(model, frame, ROWS % 2).x
        assert torch.equal(x, torch.tensor(frame.to_numpy(float), dtype=dtype))


def test_scikit_learn_says_which_cells_it_cannot_take():
    linear = pytest.importorskip("sklearn.linear_model")
    model = linear.RidgeClassifier().fit(PEOPLE[["rate"]].fillna(0), LABELS)
    with pytest.raises(AdvgeomError, match=r"p3 has no value under 'rate'.*fails on missing values"):
        match_data([model], (PEOPLE, LABELS))
    with pytest.raises(AdvgeomError, match=r"has 'n\.a\.' under 'rate'"):
        match_data([model], (PEOPLE.assign(rate=np.where(GAPS, "n.a.", "0.5")), LABELS))


def test_a_function_receives_text_as_a_frame():
    matched = match_data([lambda frame: np.where(frame["job"] == "vet", "yes", "no")], (PEOPLE, LABELS))
    assert predicted(matched).tolist() == (TEST["job"] == "vet").astype(int).tolist()


def test_an_estimators_codes_are_the_values_that_occur():
    frame = PEOPLE[["income"]].assign(zip=np.array([10, 40, 75])[ROWS % 3])
    rules = data.ColumnRules(categorical="zip")
    matched = match_data([Recorder(list(frame))], (frame, LABELS), constraints=rules)
    limits = settle_limits(matched.data, constraints=rules)
    assert [side[0, 1].item() for side in limits.bounds] == [0, 2]
    assert matched.models[0].decode(torch.tensor([[0.0, code] for code in range(3)]))["zip"].tolist() == [
        10,
        40,
        75,
    ]


def test_attack_and_audit_agree_in_their_rules():
    model = Recorder(list(PEOPLE))
    audited = settle_limits(match_data([model], (TRAIN, TEST)).data, torch.tensor([0, 1]))
    given = read_inputs(model, TEST[:2], "paid", reference=TRAIN)
    assert given.notes == audited.notes and torch.equal(given.constraints.scale, audited.constraints.scale)
    assert all(map(torch.equal, given.bounds, audited.bounds)) and given.y.tolist() == ["no", "no"]


def test_too_few_rows_never_pass_for_robustness():
    model = Recorder(["income"])
    with pytest.raises(AdvgeomError, match="nothing can be attacked"):
        read_inputs(model, PEOPLE[:1], LABELS[:1])
    with pytest.warns(ag.AdvgeomWarning, match="only 5 rows"):
        read_inputs(model, PEOPLE[:5], LABELS[:5])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ((PEOPLE, LABELS[::-1]), "another order"),
        ((PEOPLE, LABELS[1:]), "one label per row"),
        ((PEOPLE, LABELS.mask(GAPS)), "label at index p3 is missing"),
        ((PEOPLE, ROWS / 7), "index p1, has '0.14"),
        ((WHOLE, "payed"), "'paid'"),
        ((PEOPLE[:0], LABELS[:0]), "empty"),
        ((PEOPLE.set_axis(["a", "b", "a"], axis=1), LABELS), "two columns named 'a'"),
        ((PEOPLE.assign(day=pd.Timestamp(2020, 1, 1)), LABELS), "'day' holds values of type Timestamp"),
        ((PEOPLE.assign(tags=[["a"]] * N), LABELS), "'tags' holds values of type list"),
        ((PEOPLE.assign(rate=np.where(GAPS, np.inf, 1)), LABELS), "'rate' is infinite at index p3"),
        (((TRAIN, "paid"), (TEST.drop(columns="job"), "paid")), "Only one of the two tables has 'job'"),
        (((TRAIN, "paid"), (np.zeros((2, 3)), [0, 1])), "Only one split"),
    ],
)
def test_doubtful_frames_are_refused(source, message):
    with pytest.raises(AdvgeomError, match=message):
        data.load(source)


def test_a_damaged_parquet_file_is_named(tmp_path):
    pytest.importorskip("pyarrow")
    (tmp_path / "t.parquet").write_text("a,b\n1,2\n")
    with pytest.raises(AdvgeomError, match="not a readable Parquet"):
        data.load(tmp_path / "t.parquet")


def test_each_set_of_a_multi_label_models_labels_is_one_class(tmp_path):
    frame = pd.DataFrame(RANDOM.normal(size=(N, 2)), columns=["a", "b"])
    labels = (frame > 0).set_axis(["red", "big"], axis=1)
    pd.concat([labels["big"], frame, labels["red"].astype(int)], axis=1).to_csv(tmp_path / "t.csv")
    arrays = torch.tensor(frame.to_numpy()), torch.tensor(labels.to_numpy())
    model = ag.Classifier(lambda x: 2 * x, multi_label=True)
    for source in (arrays, torch.utils.data.TensorDataset(*arrays), (frame, labels), tmp_path / "t.csv"):
        matched = match_data([model], source, label="red, big")
        assert torch.equal(predicted(matched), matched.data.y_test) and len(matched.data.classes) == 4
    assert matched.data.classes == ("no label", "red", "big", "red + big")
    with pytest.raises(AdvgeomError, match="1 labels for the model's 2"):
        match_data([model], (frame, labels[["red"]]))


def test_numbers_that_a_pipeline_encodes_as_categories_keep_to_those():
    pipeline, encoders, trees = (
        pytest.importorskip(f"sklearn.{name}") for name in ("pipeline", "preprocessing", "tree")
    )
    frame = pd.DataFrame({"zip": np.array([10, 40, 75])[ROWS % 3], "floor": ROWS % 4})
    model = pipeline.make_pipeline(encoders.OneHotEncoder(), trees.DecisionTreeClassifier()).fit(
        frame, LABELS
    )
    schema = read_inputs(model, frame, LABELS.to_numpy()).schema
    assert [(one.kind, one.values) for one in schema.entries] == [
        ("category", (10, 40, 75)),
        ("whole number", ()),
    ]


def test_a_file_without_a_header_takes_the_estimators_names(tmp_path):
    WHOLE.to_csv(tmp_path / "t.csv", index=False, header=False)
    matched = match_data([Recorder(list(PEOPLE))], tmp_path / "t.csv")
    assert (
        matched.data.schema.names == tuple(PEOPLE)
        and received(matched)["job"].tolist() == TEST["job"].tolist()
    )


@pytest.mark.parametrize("separators", [{}, {"sep": ";", "decimal": ","}])
def test_a_slip_among_numbers_makes_no_category_of_them(tmp_path, separators):
    model, path = Recorder(list(PEOPLE)), tmp_path / "t.csv"
    WHOLE.to_csv(path, index=False, na_rep="?", **separators)
    pd.testing.assert_frame_equal(
        received(match_data([model], path)), TEST[list(PEOPLE)].reset_index(drop=True)
    )
    path.write_text(path.read_text().replace("?", "#DIV/0!", 1))
    with pytest.raises(AdvgeomError, match="line 5, has '#DIV/0!' under 'rate'"):
        match_data([model], path)


def test_an_earlier_results_schema_serves_another_model_and_new_references():
    given = read_inputs(Recorder(list(PEOPLE)), PEOPLE, LABELS)
    other = for_schema(ag.Classifier(Recorder(["job", "income"])), given.schema, given.x)
    assert other.predict(given.x).tolist() == (LABELS == "no").tolist()
    x, labels = encoded_reference((WHOLE[:3], "paid"), given.schema, given.x.dtype)
    assert torch.equal(x, given.x[:3]) and labels.tolist() == ["no"] * 3


def test_rules_from_rows_of_one_class_come_with_a_warning():
    with pytest.warns(ag.AdvgeomWarning, match="60 rows of one class"):
        read_inputs(torch.nn.Linear(1, 2), EVERY_TYPE[["float64"]], np.zeros(N))
