"""Estimators, and functions that take arrays or return only labels."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.compose import make_column_transformer
from sklearn.covariance import EllipticEnvelope
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.svm import SVC, LinearSVC
from toys import A, problem

import advgeom as ag
from advgeom.models.classifier import open_classifier, with_class_names
from advgeom.models.fingerprint import weights_hash
from advgeom.runtime.hashing import digest

pytestmark = pytest.mark.filterwarnings("ignore::advgeom.AdvgeomWarning")

X = torch.rand(120, 3, generator=torch.Generator().manual_seed(0))
Y = X.argmax(1)
NAMES = np.array(["ant", "bee", "cat"])

# Each gives the class of the largest feature, with the access and the options that it needs.
FORMS = {
    "torch": (lambda x: 3 * x, "gradients", {}),
    "array scores": (lambda x: x.astype(float), "scores", {}),
    "array scores from a tensor": (lambda x: x.detach().numpy(), "scores", {}),
    "array among other outputs": (lambda x: (x.argmax(1), x.astype(float)), "scores", {}),
    "list of rows": (lambda x: x.tolist(), "scores", {}),
    "frame": (lambda x: pd.DataFrame(x), "scores", {}),
    "votes": (lambda x: (x * 1e6).astype(int), "scores", {}),
    "NumPy that also runs on tensors": (lambda x: np.asarray(x) - x.max(1)[0] * 0, "scores", {}),
    "tensor labels": (lambda x: x.argmax(1), "labels", {}),
    "column of labels": (lambda x: x.argmax(1)[:, None].astype(np.uint8), "labels", {}),
    "list of labels": (lambda x: x.argmax(1).tolist(), "labels", {}),
    "float labels": (lambda x: x.argmax(1).astype(float), "labels", {}),
    "selected labels": (lambda x: {"label": x.argmax(1), "x": x}, "labels", {"output": "label"}),
    "text": (lambda x: pd.Series(NAMES[x.argmax(1)]), "labels", {"classes": NAMES}),
    "indices with names": (lambda x: x.argmax(1), "labels", {"classes": ["z", "y", "x"]}),
    "codes": (lambda x: x.argmax(1) - 1.0, "labels", {"classes": [-1, 0, 1]}),
}


@pytest.mark.parametrize(("function", "access", "options"), FORMS.values(), ids=FORMS)
def test_every_form_of_function_is_read(function, access, options):
    classifier = ag.Classifier(function, **options)
    expected = Y - 1 if -1 in list(options.get("classes", [])) else Y
    assert torch.equal(classifier.predict(X), expected)
    assert torch.equal(classifier.predict(X[Y == 2][:1]), expected[Y == 2][:1])
    with open_classifier(classifier, X) as opened:
        assert opened.access == access
        assert torch.equal(opened.logits(X).argmax(1), Y) or opened.read.open_ended


def test_a_function_that_needs_arrays_may_run_a_network():
    model, x, y = problem()
    with open_classifier(lambda v: model(torch.from_numpy(v)).numpy(), x) as opened:
        assert opened.access == "scores"
        assert torch.equal(opened.predict(x), y)


def test_classes_beyond_the_first_inputs_keep_their_labels():
    x = X[Y.argsort()]
    with open_classifier(lambda v: 4 * v.argmax(1), x) as opened:
        assert torch.equal(opened.predict(x), 4 * x.argmax(1))
        assert (opened.logits(x[-1:])[0, 0], opened.logits(x[-1:]).max()) == (0, 1)
        opened.as_labels([8], 1)
        assert opened.logits(x[-1:]).argmax() == 8


def test_zeros_and_ones_may_turn_out_to_be_labels_or_a_probability():
    x = torch.tensor([[0.0], [0], [1], [1], [2], [0.4], [0.6]])
    with open_classifier(lambda v: np.where(abs(v) > 9, 1, v.astype(float))[:, 0], x) as opened:
        assert opened.predict(x).tolist() == [0, 0, 1, 1, 2, 0, 1]


def test_text_labels_need_a_list_of_classes():
    def function(x):
        return NAMES[x.argmax(1)]

    with pytest.raises(ag.AdvgeomError, match="List its classes"):
        ag.Classifier(function).predict(X)
    with pytest.raises(ag.AdvgeomError, match="label 'cat'"):
        ag.Classifier(function, classes=["ant", "bee"]).predict(X)
    assert torch.equal(with_class_names(function, X, NAMES).predict(X), Y)


ESTIMATORS = {
    "linear": (LogisticRegression(), NAMES[Y]),
    "margins": (LinearSVC(), np.array([-1, 1])[(Y == 1).long()]),
    "pairs": (SVC(decision_function_shape="ovo"), 2 * Y.numpy() + 1),
    "forest": (RandomForestClassifier(4, random_state=0), Y.numpy() == 0),
    "threshold": (FixedThresholdClassifier(LogisticRegression(), threshold=0.2), Y.numpy() == 0),
}


@pytest.mark.parametrize(("estimator", "labels"), ESTIMATORS.values(), ids=ESTIMATORS)
def test_an_estimators_predict_decides(estimator, labels):
    estimator.fit(X.numpy(), labels)
    x = torch.rand(500, 3)
    expected = estimator.predict(x.numpy())
    for model, access in ((estimator, "scores"), (estimator.predict, "labels")):
        with open_classifier(model, x) as opened:
            assert opened.access == access
            assert (estimator.classes_[opened.predict(x)] == expected).all()
            assert torch.equal(opened.logits(x).argmax(1), opened.predict(x))
            assert torch.equal(opened.without_scores().predict(x), opened.predict(x))


@pytest.mark.filterwarnings("error")
def test_an_estimator_gets_the_table_that_it_was_fitted_on():
    def decode(x):
        return pd.DataFrame({"size": x[:, 0], "kind": NAMES[x[:, 1].long()]})

    x = torch.stack([X[:, 0], Y], 1)
    encode = make_column_transformer((OneHotEncoder(), ["kind"]), remainder="passthrough")
    pipeline = make_pipeline(encode, LogisticRegression()).fit(decode(x), Y)
    assert torch.equal(ag.Classifier(pipeline, decode=decode).predict(x), Y)
    assert torch.equal(ag.Classifier(lambda frame: pipeline.predict(frame), decode=decode).predict(x), Y)
    frame = decode(x)
    assert torch.equal(ag.Classifier(pipeline).predict(frame[["kind", "size"]]), Y)
    assert torch.equal(ag.Classifier(lambda rows: pipeline.predict(rows)).predict(frame), Y)
    network, inputs, classes = problem()
    assert torch.equal(ag.Classifier(lambda v: network(v)).predict(pd.DataFrame(inputs.double())), classes)
    named = HistGradientBoostingClassifier(max_iter=3).fit(pd.DataFrame(x, columns=["a", "b"]), Y)
    assert torch.equal(ag.Classifier(named).predict(x), Y)


def test_a_model_that_cannot_run_is_named():
    with pytest.raises(ag.AdvgeomError, match="NotFittedError"):
        ag.Classifier(LogisticRegression()).predict(X)
    with pytest.raises(ag.AdvgeomError, match="expecting 2 features"):
        ag.Classifier(LogisticRegression().fit(X[:, :2], Y)).predict(X)
    with pytest.raises(ag.AdvgeomError, match="its own classes"):
        ag.Classifier(LogisticRegression().fit(X, Y), classes=["a", "b", "c"])


@pytest.mark.parametrize("method", [A.PGD(0.3, steps=3), A.Minimal(2, effort=0.1)], ids=["PGD", "Minimal"])
def test_a_gradient_attack_does_not_read_as_robust(method):
    forest = RandomForestClassifier(2, random_state=0).fit(X, Y)
    x, y = X[:4], forest.predict(X[:4])
    for model in (forest, ag.Classifier(lambda v: forest.predict(v), classes=3)):
        with pytest.warns(ag.AdvgeomWarning, match="unreliable"):
            adv = ag.attack(model, x, y, method)
        assert (adv.success | adv.failed).all()
        assert (forest.predict(adv.examples) != y).tolist() == adv.success.tolist()


@pytest.mark.parametrize("labels", [NAMES, np.array([1, 2, 3]), np.array([-1, 0, 1])], ids=str)
def test_attack_takes_the_models_own_labels(labels):
    estimator = LogisticRegression().fit(X, labels[Y])
    x, y = X[Y == 0][:3], labels[[0, 0, 0]]
    options = {"target": labels[1], "reference": (X, labels[Y])}
    for model in (estimator, ag.Classifier(lambda v: estimator.predict(v), classes=labels)):
        adv = ag.attack(model, x, y, A.DecisionBased(2, queries=40), **options)
        assert (adv.labels.tolist(), adv.predicted.tolist()) == ([0] * 3, [1] * 3)
        assert (estimator.predict(adv.examples) == labels[1]).all()
        assert adv.settings["classes"] == list(map(str, labels))


def test_a_function_takes_text_classes_from_the_labels():
    adv = ag.attack(lambda v: NAMES[v.argmax(1)], X[:9], NAMES[Y[:9]], A.DecisionBased(2, queries=40))
    assert torch.equal(adv.predicted, adv.examples.argmax(1))
    adv = ag.attack(lambda v: NAMES[v.argmax(1)], X[Y == 1][:2], ["bee"] * 2, A.DecisionBased(2, queries=60))
    assert adv.success.all() and adv.predicted.tolist() == [1, 1]
    with pytest.raises(ag.AdvgeomError, match="outputs have no names"):
        ag.attack(lambda v: v, X, NAMES[Y], A.PGD(0.1))


def test_an_attack_follows_a_tuned_threshold():
    linear = LogisticRegression().fit(X, Y == 0)
    tuned = FixedThresholdClassifier(LogisticRegression(), threshold=0.2).fit(X, Y == 0)
    x = X[:6]
    adv = ag.attack(tuned, x, tuned.predict(x), A.DecisionBased(2, queries=300), bounds=None)
    truth = abs(linear.decision_function(x) - np.log(0.2 / 0.8)) / np.linalg.norm(linear.coef_)
    np.testing.assert_allclose(adv.distance, truth, rtol=0.05, atol=1e-5)  # One input lies at 2e-5.


def test_a_missing_value_reaches_an_estimator_and_stays_missing():
    x = X.clone()
    x[::2, 0] = torch.nan
    trees = HistGradientBoostingClassifier(max_iter=2).fit(x, Y)
    y = trees.predict(x)
    adv = ag.attack(trees, x[:4], y[:4], A.DecisionBased(2, queries=30), reference=(x, y))
    assert torch.equal(adv.examples.isnan(), x[:4].isnan())
    assert (trees.predict(adv.examples) != y[:4]).all()


def test_an_attack_on_a_data_frame_keeps_its_columns(tmp_path):
    frame = pd.DataFrame(
        {"size": 100 * X[:, 0], "kind": NAMES[Y], "label": np.where(X[:, 0] > 0.5, "big", "small")}
    )
    encode = make_column_transformer((OneHotEncoder(), ["kind"]), remainder="passthrough")
    pipeline = make_pipeline(encode, LogisticRegression()).fit(frame[["size", "kind"]], frame["label"])
    adv = ag.attack(pipeline, frame[:4], "label", A.DecisionBased(2, queries=40), reference=frame)
    adv = ag.load(adv.save(tmp_path / "attack.safetensors"))
    assert (pipeline.predict(adv.schema.decode(adv.examples)) != frame["label"][:4]).all()


def test_a_search_by_scores_does_not_read_as_robust_without_any():
    with pytest.warns(ag.AdvgeomWarning, match="gives only labels"):
        adv = ag.attack(lambda v: v.argmax(1), X, Y, A.Square(0.01, steps=2))
    assert adv.failed.any() and (adv.success | adv.failed).all()


def test_calibration_takes_an_estimators_labels_and_needs_scores():
    estimator = LogisticRegression().fit(X, Y + 1)
    by_function = ag.calibrate(lambda x: estimator.predict_proba(x), X[Y < 2], Y[Y < 2])
    by_estimator = ag.calibrate(estimator, X[Y < 2], Y[Y < 2] + 1)
    assert by_estimator.temperature == pytest.approx(by_function.temperature, rel=1e-3)
    with pytest.raises(ag.AdvgeomError, match="only labels"):
        ag.calibrate(estimator.predict, X, Y + 1)
    with pytest.raises(ag.AdvgeomError, match="only labels"):
        ag.attack(estimator.predict, X, Y + 1, A.DecisionBased(), confidence=0.9)


def test_a_function_sees_few_rows_beyond_the_reported_queries():
    batches = []

    def counted(x):
        batches.append(len(x))
        return np.asarray(x).argmax(1)

    adv = ag.attack(counted, X, Y, A.Square(0.1, steps=10))
    assert 0 <= sum(batches) - adv.queries.sum() <= 40
    assert len(batches) < 40


def test_reading_a_table_and_text_labels_counts_among_capped_queries():
    batches = []

    def counted(frame):
        batches.append(len(frame))
        return np.where(frame["size"] > 0.5, "big", "small")

    frame = pd.DataFrame({"size": X[:, 0], "kind": NAMES[Y]})
    y = np.where(X[:, 0] > 0.5, "big", "small")
    adv = ag.attack(counted, frame[:8], y[:8], A.DecisionBased(2, queries=60), reference=(frame, y))
    assert adv.success.all()
    assert adv.queries.sum() >= sum(batches) and adv.queries.max() <= 60


def test_a_fingerprint_sees_inside_a_tree():
    forest = RandomForestClassifier(2, random_state=0).fit(X, Y)

    def fingerprints():
        for model in (forest, lambda x: forest.predict(x)):
            with open_classifier(model, X) as opened:
                yield digest(opened.fingerprint)
        yield weights_hash(forest)

    before = list(fingerprints())
    assert before == list(fingerprints())
    forest.estimators_[1].tree_.threshold[0] += 1e-9
    assert not set(before) & set(fingerprints())


def test_an_outlier_detector_has_the_classes_minus_one_and_one():
    detector = EllipticEnvelope(random_state=0).fit(X[:, :1])
    edge = detector.location_.item() + (-detector.offset_ * detector.covariance_.item()) ** 0.5
    x, method = torch.tensor([[edge - 0.1]]), A.DecisionBased(queries=60)
    adv = ag.attack(make_pipeline(detector), x, [1], method, bounds=(0.5, 2))
    assert adv.settings["classes"] == ["-1", "1"]
    assert adv.distance.item() == pytest.approx(0.1, rel=0.02)


@pytest.mark.parametrize("last_step", [np.sign, np.positive])
def test_signs_and_scores_in_an_array_take_the_labels_minus_one_and_one(last_step):
    x = torch.tensor([[0.2], [0.9]])
    adv = ag.attack(lambda v: last_step(np.asarray(v)[:, 0] - 0.5), x, [-1, 1], A.DecisionBased(queries=60))
    assert adv.distance.tolist() == pytest.approx([0.3, 0.4], rel=0.02)


@pytest.mark.parametrize("dtype", [object, "category"])
def test_an_attacker_may_claim_a_category_that_only_the_encoder_knows(dtype):
    jobs = pd.Series(["cook", "vet", np.nan, "judge"] * 10, dtype=object)
    train = pd.DataFrame({"job": jobs, "income": X[:40, 0].double()})
    encoder = make_pipeline(SimpleImputer(strategy="constant", fill_value="none"), OneHotEncoder())
    pipeline = make_pipeline(make_column_transformer((encoder, ["job"])), LogisticRegression())
    pipeline.fit(train, jobs == "judge")
    cooks = train[jobs == "cook"][:3].astype({"job": dtype})
    adv = ag.attack(pipeline, cooks, [False] * 3, A.DecisionBased(queries=100))
    assert set(adv.schema.entries[0].values) == {"cook", "vet", "judge"}
    assert adv.schema.decode(adv.examples)["job"].tolist() == ["judge"] * 3
    assert adv.distance.tolist() == pytest.approx([1, 1, 1], rel=0.02)


def test_predictions_can_be_given_back_as_labels_that_count_from_one():
    estimator = LogisticRegression().fit(X, Y + 1)
    x = X[Y > 0][:4]
    predicted = ag.Classifier(estimator).predict(x)
    assert predicted.tolist() == estimator.predict(x).tolist()
    found = ag.attack(estimator, x, predicted, ag.attacks.DecisionBased(queries=20), bounds=None)
    assert (found.status != ag.Status.ALREADY_MET).all()


def test_weights_from_inference_mode_get_a_message_with_the_cure():
    with torch.inference_mode():
        model = torch.nn.Linear(3, 3)
    with pytest.raises(ag.AdvgeomError, match="outside that block"):
        ag.Classifier(model).predict(X)
