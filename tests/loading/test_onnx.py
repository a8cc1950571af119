"""ONNX files, against ONNX Runtime's own answers and against the PyTorch models that they came from."""

import copy
import sys
import warnings
from types import SimpleNamespace

import numpy as np
import onnx
import onnx2fx
import onnxruntime
import pandas as pd
import pytest
import torch
from onnx import numpy_helper, parser
from onnx2fx.op_registry import registry_context
from simulated_device import simulated
from torch import nn
from toys import Then, problem

import advgeom as ag
from advgeom.loading.models import load_with_notes
from advgeom.loading.onnx import graph
from advgeom.loading.onnx.runtime import Runtime
from advgeom.models.blocks import default_layers
from advgeom.models.classifier import open_classifier
from advgeom.models.converted import in_torch
from advgeom.models.layers import capture
from advgeom.runtime.hashing import digest

QUICK = ag.attacks.Minimal(2, effort=0.1)
WEIGHTS = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)
WEIGHTS -= WEIGHTS.mean(0)


@pytest.fixture
def exported(tmp_path):
    """Export a module for batches of `rows`, or of any size if that is None."""

    def export(model, x, rows=None, dynamo=False, **options):
        if rows is None and dynamo:
            options["dynamic_shapes"] = ({0: "n"},)
        elif rows is None:
            options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "n"}}} | options
        file = tmp_path / "model.onnx"
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(model.eval(), (x[: rows or 2],), file, dynamo=dynamo, verbose=False, **options)
        return file

    return export


@pytest.fixture
def written(tmp_path):
    """Write a graph that is given in ONNX's text form, where `w` is a matrix of shape (4, 3)."""

    def write(text):
        model = parser.parse_model(f'<ir_version: 9, opset_import: ["": 18, "ai.onnx.ml": 3]> model {text}')
        model.graph.initializer.append(numpy_helper.from_array(WEIGHTS, "w"))
        onnx.save(model, tmp_path / "model.onnx")
        return tmp_path / "model.onnx"

    return write


def runtime_answers(file, x):
    session = onnxruntime.InferenceSession(file)
    return session.run(None, {session.get_inputs()[0].name: x.numpy()})


def access(model, x):
    with open_classifier(model, x) as classifier:
        return classifier.access


def gradient(model, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(model(x)[:, 0].sum(), x)[0]


def assert_same_model(loaded, model, x):
    """Both of its forms give the module's values for any batch size, and it has the module's gradient."""
    with open_classifier(loaded, x) as classifier:
        for form in (classifier, in_torch(classifier)):
            for n in (1, 3, len(x)):
                assert torch.allclose(form.model(x[:n]), model(x[:n]), atol=1e-5)
    assert torch.allclose(gradient(loaded, x), gradient(model, x), atol=1e-5)


def hub_model(kind):
    import transformers

    if kind == "resnet":
        options = {"embedding_size": 4, "hidden_sizes": [4, 8], "depths": [1, 1], "layer_type": "basic"}
        network = transformers.ResNetForImageClassification(transformers.ResNetConfig(**options))
    else:
        options = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
        config = transformers.ViTConfig(**options, image_size=16, patch_size=8, initializer_range=0.3)
        network = transformers.ViTForImageClassification(config)
    return Then(network, lambda output: output.logits).eval()


@pytest.mark.parametrize("kind", ["resnet", "vit"])
@pytest.mark.parametrize(("dynamo", "rows"), [(True, 2), (False, None), (False, 1)])
def test_current_exports_give_the_networks_values_gradients_and_layers(kind, dynamo, rows, exported):
    model, x = hub_model(kind), torch.rand(5, 3, 16, 16)
    loaded = ag.load_model(exported(model, x, rows, dynamo))
    assert_same_model(loaded, model, x)
    layers = default_layers(loaded, x)
    assert len(layers) > 6 and torch.allclose(capture(loaded, x, layers)[-1], model(x), atol=1e-5)


class Attention(nn.Module):
    """Its export spells out the batch size in a constant, and in shapes whose first axis is another."""

    def __init__(self):
        super().__init__()
        self.token, self.attend = (
            nn.Parameter(torch.randn(1, 1, 4)),
            nn.MultiheadAttention(4, 2, batch_first=True),
        )

    def forward(self, x):
        x = torch.cat([self.token.expand(len(x), -1, -1), x], 1)
        return self.attend(x, x, x)[0][:, 0]


@pytest.mark.parametrize("rows", [1, 2, 4])
def test_a_batch_size_that_is_spelt_out_throughout_is_lifted(rows, exported):
    model, x = Attention().eval(), torch.rand(7, 3, 4)
    assert_same_model(ag.load_model(exported(model, x, rows)), model, x)


def small_cnn():
    layers = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU6(), nn.MaxPool2d(2), nn.ZeroPad2d((0, 1, 1, 0))
    layers[0].weight.data *= 10  # so that both limits of the ReLU6 are met
    head, x, _ = problem((2, 3, 3), hidden=12)
    model = nn.Sequential(*layers, Then(head, before=lambda h: h.view(len(h), -1))).eval()
    x = torch.rand(4, 1, 6, 6)
    head[-1].bias.data -= model(torch.rand(64, 1, 6, 6)).mean(0)
    return model, x, model(x).argmax(1)


@pytest.mark.parametrize(("rows", "end"), [(1, nn.Identity()), (3, nn.Softmax(1)), (None, nn.LogSoftmax(1))])
def test_distances_and_proofs_are_those_of_the_pytorch_model(rows, end, exported):
    """Its `view` spells out the batch size, even in the export that claims to take any."""
    model, x, y = small_cnn()
    model = nn.Sequential(model, Then(end, before=lambda z: 300 * z))  # so that a softmax saturates
    loaded = ag.load_model(exported(model, x, rows))
    found, plain = (ag.attack(one, x, y, QUICK) for one in (loaded, model))
    assert found.success.all() and not found.adaptations and not found.doubts
    assert torch.allclose(found.distance, plain.distance, rtol=0.01)
    proof, direct = (
        ag.certify(one, x[:2], y[:2], attack=plain[:2], method="crown") for one in (loaded, model)
    )
    assert (proof.radius > 0).all() and torch.allclose(proof.radius, direct.radius, rtol=0.05)


def test_the_search_leaves_the_runtime_to_judge(exported, monkeypatch):
    model, x, y = problem()
    loaded, rows = ag.load_model(exported(model, x)), []
    run = Runtime.__call__
    monkeypatch.setattr(Runtime, "__call__", lambda self, x: rows.append(len(x[0])) or run(self, x))
    few, many = (ag.attack(loaded, x, y, ag.attacks.PGD(1e-4, steps=steps)) for steps in (1, 50))
    assert many.queries.sum() > 5 * few.queries.sum() and rows[: len(rows) // 2] == rows[len(rows) // 2 :]


def test_only_the_runtime_decides_even_if_the_conversion_goes_wrong_later(exported):
    model, x, y = problem()
    file = exported(model, x)
    loaded = ag.load_model(file)
    loaded.gemm2.bias += torch.tensor([0.3, 0.0, -0.3, 0.1])
    found = ag.attack(loaded, x, y, QUICK)
    assert found.success.all() and (runtime_answers(file, found.examples)[0].argmax(1) != y.numpy()).all()
    assert torch.allclose(found.distance, ag.attack(model, x, y, QUICK).distance, rtol=0.01)
    with pytest.raises(ag.AdvgeomError, match="scores differ"):
        ag.certify(loaded, x, y, attack=False)


CLIPPED = "(float[n, 4] x) => (float[n, 3] y) <float top = {1.5}> {c = Clip(x, , top) y = MatMul(c, w)}"


def converted_with(function):
    """Make the converter compute Clip as `function` does."""
    onnx2fx.register_op(
        "Clip",
        lambda builder, node: builder.call_function(function, (builder.get_value("x0"),)),
        since_version=13,
    )


def test_a_wrong_conversion_is_named_and_the_model_is_attacked_without_gradients(written):
    file, x = written(CLIPPED), torch.rand(5, 4)
    with registry_context():
        converted_with(torch.neg)
        loaded = load_with_notes(file)
    assert "without gradients" in loaded.notes[0] and "operation Clip" in loaded.notes[0]
    assert access(loaded.model, x) == "scores"
    assert np.array_equal(loaded.model(x), runtime_answers(file, x)[0])


def test_no_proof_rests_on_a_conversion_that_is_wrong_only_far_from_the_inputs(written):
    """Dropping the limit changes no value for inputs in [0, 1], but would be proven for larger ones."""
    file, x = written(CLIPPED), torch.rand(2, 4)
    y = torch.from_numpy(runtime_answers(file, x)[0].argmax(1))
    assert (ag.certify(ag.load_model(file), x, y, bounds=None, attack=False, method="crown").radius > 0).all()
    with registry_context():
        converted_with(torch.clone)
        model = ag.load_model(file)
    assert access(model, x) == "gradients"
    with pytest.raises(ag.AdvgeomError, match="Clip is not converted exactly"):
        ag.certify(model, x, y, bounds=None)


def test_an_audit_names_an_operation_that_has_no_conversion(written, short_side_stages):
    file = written("""(float[1, 4] x) => (float[1, 3] y)
        {u = ai.onnx.ml.Normalizer<norm="L2">(x)  y = MatMul(u, w)}""")
    x = torch.rand(60, 4)
    y = (x @ torch.from_numpy(WEIGHTS)).argmax(1)
    result = ag.audit(file, (x, y, x, y), samples=3, attacks="l2", effort=0.1, rubbish=0)
    assert result.summary()["test_accuracy"] == 1 and result.attacks["l2"].success.all()
    assert any("Normalizer" in note for note in result.notes)


def test_an_audit_traces_and_certifies(exported):
    model, x, y = problem(n=80, hidden=8)
    result = ag.audit(exported(model, x, 1), (x, y, x, y), samples=4, attacks="l2", effort=0.1, rubbish=0)
    assert result.model == "model" and result.check.verdict == "sound"
    assert result.traces["l2"].layers[-3:] == ["gemm1", "relu1", "gemm2"]
    assert (result.certificate.radius > 0).all()


TREE = """(float[n, 4] x) => (string[n] label, seq(map(string, float)) probabilities) {
    label, table = ai.onnx.ml.TreeEnsembleClassifier <
        classlabels_strings=["low", "mid", "high"], nodes_treeids=[0, 0, 0], nodes_nodeids=[0, 1, 2],
        nodes_featureids=[1, 0, 0], nodes_values=[0.5, 0.0, 0.0], nodes_modes=["BRANCH_LEQ", "LEAF", "LEAF"],
        nodes_truenodeids=[1, 0, 0], nodes_falsenodeids=[2, 0, 0], class_treeids=[0, 0, 0, 0],
        class_nodeids=[1, 1, 2, 2], class_ids=[0, 1, 1, 2], class_weights=[0.9, 0.1, 0.2, 0.8]> (x)
    probabilities = ai.onnx.ml.ZipMap <classlabels_strings=["low", "mid", "high"]> (table)}"""


def test_a_tree_with_text_labels_is_attacked_to_its_threshold(written):
    loaded, x = load_with_notes(written(TREE)), torch.tensor([[0.5, 0.2, 0.5, 0.5], [0.5, 0.9, 0.5, 0.5]])
    assert "TreeEnsembleClassifier" in loaded.notes[0]
    assert np.allclose(loaded.model.predict_proba(x), [[0.9, 0.1, 0], [0, 0.2, 0.8]])
    found = ag.attack(loaded.model, x, ["low", "high"], ag.attacks.DecisionBased(2, 500))
    assert found.predicted.tolist() == [2, 0] and found.distance.tolist() == pytest.approx(
        [0.3, 0.4], rel=0.05
    )


def test_a_label_that_is_the_highest_score_keeps_the_gradients_and_names_the_classes(written):
    file = written("""(float[n, 4] x) => (int64[n] label, float[n, 3] p)
        <int64[3] classes = {7, 3, 5}, int64[1] flat = {-1}> {
        s = ai.onnx.ml.Scaler<offset=[0.5, 0.4, 0.3, 0.2], scale=[2.0, 1.0, 2.0, 3.0]>(x)
        z = MatMul(s, w)  p = Softmax(z)  index = ArgMax<axis=1>(p)
        chosen = ai.onnx.ml.ArrayFeatureExtractor(classes, index)  label = Reshape(chosen, flat)}""")
    model, x = ag.load_model(file), torch.rand(9, 4)
    labels = runtime_answers(file, x)[0]
    assert model.predict(x).tolist() == labels.tolist()
    assert (ag.certify(model, x[:2], labels[:2], attack=False, method="crown").radius > 0).all()


def test_a_label_from_a_threshold_overrules_the_scores_and_columns_go_by_name(written):
    file = written("""(float[n, 1] age, float[n, 1] dose) => (int64[n, 1] label, float[n, 1] risk)
        <float limit = {0.8}> {risk = Sub(dose, age)
        over = Greater(risk, limit)  label = Cast<to=7>(over)}""")
    model = ag.load_model(file)
    assert model.predict(pd.DataFrame({"dose": [0.9, 0.9], "age": [0.0, 0.3]})).tolist() == [1, 0]
    assert ag.Classifier(model).predict(torch.tensor([[0.0, 0.9], [0.3, 0.9]])).tolist() == [1, 0]


def test_one_of_several_outputs_is_selected_by_name_or_position(written):
    model = ag.load_model(
        written("""(float[2, 4] x) => (float[2, 4] hidden, float[2, 3] scores)
            {hidden = Relu(x)  scores = MatMul(hidden, w)}""")
    )
    x = torch.rand(5, 4)
    y = (x @ torch.from_numpy(WEIGHTS)).argmax(1)
    for output in ("scores", 1):
        assert torch.equal(ag.Classifier(model, output).predict(x), y)
        assert ag.attack(model, x, y, QUICK, output=output).success.all()
    with pytest.raises(ag.AdvgeomError, match="'hidden', 'scores'"):
        ag.Classifier(model).predict(x)


def test_further_inputs_are_passed_on(written):
    text = "(float[1, 4] x, float[1, 3] prior) => (float[1, 3] y) {z = MatMul(x, w) y = Add(z, prior)}"
    model, x, prior = ag.load_model(written(text)), torch.rand(5, 4), 0.1 * torch.randn(5, 3)
    y = (x @ torch.from_numpy(WEIGHTS) + prior).argmax(1)
    found = ag.attack(model, x, y, QUICK, extra_inputs=prior)
    assert ((found.examples @ torch.from_numpy(WEIGHTS) + prior).argmax(1) != y).all()
    with pytest.raises(ag.AdvgeomError, match="2 inputs: x, prior"):
        ag.attack(model, x, y, QUICK)


@pytest.mark.parametrize(
    "text",
    [
        "(float[n, 4] x) => (float[1, 3] y) <int64[2] one = {1, 4}> {r = Reshape(x, one) y = MatMul(r, w)}",
        "(float[1, 4] x) => (float[3] y) {s = Squeeze(x) y = MatMul(s, w)}",
        "(double[n, 4] x) => (float[n, 3] y) {f = Cast<to=1>(x) y = MatMul(f, w)}",
        "(float[n, 2, 2, 1] x) => (float[n, 3] y) {f = Flatten(x) y = MatMul(f, w)}",
    ],
    ids=["secretly one row", "no batch axis in the output", "double", "image for flat rows"],
)
def test_odd_signatures(text, written):
    model, x = ag.load_model(written(text)), torch.rand(5, 4)
    plain = Then(nn.Identity(), lambda v: v @ torch.from_numpy(WEIGHTS))
    y = plain(x).argmax(1)
    assert torch.allclose(*(ag.attack(one, x, y, QUICK).distance for one in (model, plain)), rtol=0.01)


def test_a_channels_last_graph_takes_both_layouts_behind_a_normalisation(exported):
    model, x, _ = problem((3, 4, 5))
    file = exported(Then(model, before=lambda v: v.permute(0, 3, 1, 2)), x.permute(0, 2, 3, 1))
    loaded = ag.load_model(file)
    assert_same_model(loaded, model, x)
    assert torch.equal(loaded(x.permute(0, 2, 3, 1)), loaded(x)) and loaded.image_shape == (3, 4, 5)
    scaling = {"mean": [0.1, 0.2, 0.3], "std": 0.5}
    assert_same_model(ag.load_model(file, **scaling), ag.load_model(model, **scaling), x)
    with pytest.raises(ag.AdvgeomError, match=r"shape \(n, 4, 5, 3\)"):
        ag.Classifier(loaded).predict(x[..., :4])


@pytest.mark.parametrize("axes", [{0: "n", 2: "h", 3: "w"}, {2: "h", 3: "w"}])
def test_a_graph_for_images_of_any_size(axes, exported):
    pooled = Then(nn.Conv2d(3, 4, 3), lambda h: h.reshape(h.shape[0], 4, h.shape[2] * h.shape[3]).mean(2))
    file = exported(pooled, torch.rand(2, 3, 8, 8), dynamic_axes={"x": axes})
    assert_same_model(ag.load_model(file), pooled, torch.rand(5, 3, 6, 9))


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_quantised_model_is_attacked_through_its_rounding(per_channel, exported, tmp_path):
    from onnxruntime.quantization import quantize_static

    model, x, _ = problem(n=40)
    feeds, file = iter([{"x": x.numpy()}]), tmp_path / "quantised.onnx"
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    quantize_static(exported(model, x), file, reader, per_channel=per_channel, reduce_range=True)
    x, y = x[:3], torch.from_numpy(runtime_answers(file, x[:3])[0].argmax(1))
    found, plain = (ag.attack(one, x, y, QUICK) for one in (ag.load_model(file), model))
    assert (runtime_answers(file, found.examples)[0].argmax(1) != y.numpy()).all()
    assert found.adaptations and found.distance.sum() < 1.2 * plain.distance.sum()


def test_whole_number_inputs_are_rounded_and_said_to_be(written):
    loaded = load_with_notes(
        written("(uint8[n, 4] x) => (float[n, 3] y) {f = Cast<to=1>(x) y = MatMul(f, w)}")
    )
    assert "uint8" in loaded.notes[0]
    assert np.allclose(loaded.model(torch.tensor([[0.6, -3, 300, 7.2]])), [1, 0, 255, 7] @ WEIGHTS)


def test_external_weights_are_read_only_from_beside_the_file(exported, tmp_path):
    model, x, _ = problem()
    stored, folder = onnx.load(exported(model, x)), tmp_path / "inner"
    folder.mkdir()
    onnx.save(stored, folder / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    assert_same_model(ag.load_model(folder / "m.onnx"), model, x)
    (folder / "m.data").rename(tmp_path / "m.data")
    with pytest.raises(ag.AdvgeomError, match="external weights"):
        ag.load_model(folder / "m.onnx")
    for tensor in stored.graph.initializer:
        tensor.external_data[0].value = "../m.data"
    (folder / "m.onnx").write_bytes(stored.SerializeToString())
    with pytest.raises(ag.AdvgeomError, match="outside"):
        ag.load_model(folder / "m.onnx")


def test_saved_work_is_tied_to_the_file(written):
    def identity(text):
        loaded = load_with_notes(written(text))
        with open_classifier(loaded.model, torch.zeros(2, 4)) as classifier:
            return digest(classifier.fingerprint), copy.deepcopy(loaded).provenance()["weights"]["sha256"]

    for text, old, new in ((CLIPPED, "1.5", "2.5"), (TREE, "0.5, 0.0", "0.6, 0.0")):
        first, again, changed = map(identity, (text, text, text.replace(old, new)))
        assert first == again and first[0] != changed[0] and first[1] != changed[1]


def test_files_that_cannot_be_used_are_explained(written, tmp_path, monkeypatch):
    def refusal(file):
        with pytest.raises(ag.AdvgeomError) as caught:
            ag.load_model(file)
        return str(caught.value)

    for name, content, message in [
        ("text.onnx", b"version https://git-lfs", "cannot be read as an ONNX model"),
        ("empty.onnx", b"", "holds no graph"),
        ("forest.joblib", b"", "never opens"),
    ]:
        (tmp_path / name).write_bytes(content)
        assert message in refusal(tmp_path / name)
    assert "Unheard" in refusal(written("(float[n, 4] x) => (float[n, 4] y) {y = Unheard(x)}"))
    assert "neither scores" in refusal(written("(float[n, 4] x) => (int64[n, 4] y) {y = Cast<to=7>(x)}"))
    monkeypatch.setattr(graph, "MOST_BYTES", 40)
    assert "limit is 2 GB" in refusal(written(CLIPPED))
    monkeypatch.setitem(sys.modules, "advgeom.loading.onnx.files", None)
    assert "advgeom[onnx]" in refusal(written(CLIPPED))


def test_the_conversion_moves_to_a_gpu_while_the_runtime_stays_on_the_cpu(exported):
    model, x = Attention().eval(), torch.rand(3, 3, 4)
    loaded, y = ag.load_model(exported(model, x)), model(x).argmax(1)
    usual = ag.attack(loaded, x, y, ag.attacks.PGD(0.5, steps=3))
    with simulated("mps") as gpu:
        device = gpu.device
        moved = ag.attack(loaded.to(device), x.to(device), y, ag.attacks.PGD(0.5, steps=3))
        assert torch.allclose(moved.examples.cpu(), usual.examples) and not moved.doubts
