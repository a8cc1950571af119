"""Tiny random models in local folders, each against its own library's pipeline."""

import json
import os
import re

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from advgeom import AdvgeomError
from advgeom.loading.data_matching import match_data
from advgeom.loading.models import load_with_notes
from advgeom.workflows import layers, load_model

PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (50, 70, 3), dtype=np.uint8))


def seen_by(model, folder, name):
    """The photograph as an audit reads it from a class folder, and its label."""
    for split in ("train", "val"):
        (folder / "photos" / split / name).mkdir(parents=True)
        PHOTO.save(folder / "photos" / split / name / "a.png")
    data = match_data([model], folder / "photos").data
    assert torch.equal(data.x_test, (data.x_test * 255).round() / 255)
    return data.x_test, int(data.y_test)


@pytest.fixture
def resnet(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [2, 2]}
    config = transformers.ResNetConfig(**sizes, id2label={0: "dog", 1: "owl", 2: "tabby, tabby cat"})
    network = transformers.ResNetForImageClassification(config).eval()
    network.save_pretrained(tmp_path)
    return transformers, network


@pytest.mark.parametrize("kind", ["ConvNext", "MobileViT"])  # the second turns RGB into BGR
def test_hugging_face(resnet, tmp_path, kind):
    transformers, network = resnet
    options = {"crop_size": 32, "size": 40} if kind == "MobileViT" else {"size": {"shortest_edge": 32}}
    processor = getattr(transformers, f"{kind}ImageProcessor")(**options)
    processor.save_pretrained(tmp_path)
    model = load_model(f"hf:{tmp_path}")
    x, label = seen_by(model, tmp_path, "Tabby_cat")
    torch.testing.assert_close(model(x).logits, network(**processor(PHOTO, return_tensors="pt")).logits)
    assert label == 2 and model(torch.rand(2, 3, 8, 8)).logits.shape == (2, 3)
    blocks = [f"resnet.encoder.stages.{i}.layers.{j}" for i in (0, 1) for j in (0, 1)]
    assert [row[0] for row in layers(model)] == [
        "input",
        "resnet.embedder",
        *blocks,
        "resnet.pooler",
        "classifier",
    ]


TRANSFORMER = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
RENAMED = {
    "ViT": TRANSFORMER,
    "DeiT": TRANSFORMER,
    "Dinov2": TRANSFORMER | {"use_swiglu_ffn": True},  # saves two of its matrices as one
    "Swin": {"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 2},
}


def transformer(kind, folder, **options):
    """A tiny transformer, saved in `folder` with a processor for images of 16 by 16 pixels."""
    transformers = pytest.importorskip("transformers")
    config = getattr(transformers, f"{kind}Config")(image_size=16, patch_size=4, **RENAMED[kind] | options)
    network = getattr(transformers, f"{kind}ForImageClassification")(config).eval()
    network.save_pretrained(folder)
    transformers.ViTImageProcessor(size=16).save_pretrained(folder)
    return network


@pytest.mark.parametrize("kind", RENAMED)
def test_fine_tuned_weights_whose_keys_transformers_renames(tmp_path, kind):
    transformer(kind, tmp_path / "base")
    tuned = transformer(kind, tmp_path / "tuned", num_labels=5)
    saved = load_file(tmp_path / "tuned/model.safetensors")
    for name, state in (("saved", saved), ("live", tuned.state_dict())):
        lightning = {f"model.{key}": value for key, value in state.items()}
        torch.save({"state_dict": lightning | {"criterion.weight": torch.ones(5)}}, tmp_path / f"{name}.ckpt")
    x = torch.rand(2, 3, 16, 16)
    for weights in ("tuned/model.safetensors", "saved.ckpt", "live.ckpt"):
        model = load_model(f"hf:{tmp_path / 'base'}", weights=tmp_path / weights)
        torch.testing.assert_close(model(x).logits, tuned(2 * x - 1).logits)


@pytest.mark.parametrize(
    "other", [{"num_hidden_layers": 3}, {"num_hidden_layers": 1}, {"num_hidden_layers": 2, "hidden_size": 4}]
)
def test_the_weights_of_another_transformer_are_refused(tmp_path, other):
    transformer("ViT", tmp_path / "base", num_hidden_layers=2)
    transformer("ViT", tmp_path / "other", **other)
    with pytest.raises(AdvgeomError, match="does not fit the model"):
        load_model(f"hf:{tmp_path / 'base'}", weights=tmp_path / "other/model.safetensors")


def test_a_processor_that_does_not_resize_leaves_images_their_size(resnet, tmp_path):
    transformers, network = resnet
    processor = transformers.ConvNextImageProcessor(do_resize=False)
    processor.save_pretrained(tmp_path)
    model = load_model(f"hf:{tmp_path}")
    x, _ = seen_by(model, tmp_path, "owl")
    assert x.shape == (1, 3, 50, 70)
    torch.testing.assert_close(model(x).logits, network(**processor(PHOTO, return_tensors="pt")).logits)


def test_a_backbone_is_no_classifier_and_remote_code_never_runs(resnet, tmp_path):
    resnet[1].resnet.save_pretrained(tmp_path)
    with pytest.raises(AdvgeomError, match=r"missing_keys.*classifier"):
        load_model(f"hf:{tmp_path}")
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.C"}})
    )
    with pytest.raises(AdvgeomError, match="custom code"):
        load_model(f"hf:{tmp_path}")
    assert not (tmp_path / "ran").exists()


def test_timm_from_a_folder_and_with_fine_tuned_weights(tmp_path):
    timm = pytest.importorskip("timm")
    network = timm.create_model("test_resnet", num_classes=3).eval()
    timm.models._hub.save_for_hf(network, tmp_path, {"label_names": ["x", "y", "z"]}, safe_serialization=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    model = load_model(f"timm:{tmp_path}")
    x, label = seen_by(model, tmp_path, "y")
    tuned = load_model("timm:test_resnet", weights=tmp_path / "model.safetensors")
    torch.testing.assert_close([model(x), tuned(x)], [network(transform(PHOTO)[None])] * 2)
    assert label == 1
    plain = load_model(model, mean=0, std=1)
    torch.testing.assert_close(plain(x), network(x))


def test_torchvision_from_its_cache_without_unpickling(tmp_path, monkeypatch):
    models = pytest.importorskip("torchvision.models")
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    network, weights = models.squeezenet1_1().eval(), models.SqueezeNet1_1_Weights.DEFAULT
    (file := tmp_path / "hub/checkpoints" / weights.url.rpartition("/")[2]).parent.mkdir(parents=True)
    torch.save(network.state_dict(), file)
    model = load_model("torchvision:squeezenet1_1.imagenet1k_v1")
    x, label = seen_by(model, tmp_path, "n01443537")
    torch.testing.assert_close(model(x), network(weights.transforms()(PHOTO)[None]))
    assert label == 1

    save_file(models.squeezenet1_1(num_classes=2).state_dict(), tmp_path / "two.safetensors")
    assert load_model("torchvision:squeezenet1_1", weights=tmp_path / "two.safetensors")(x).shape == (1, 2)

    class Loud:
        def __reduce__(self):
            return pytest.fail, ("the download ran code",)

    torch.save(Loud(), file)
    for name, message in (
        ("squeezenet1_1", "Weights only load failed"),
        ("fcn_resnet50", "no image classifier"),
    ):
        with pytest.raises(AdvgeomError, match=message):
            load_model(f"torchvision:{name}")
    assert "TORCH_FORCE_WEIGHTS_ONLY_LOAD" not in os.environ


@pytest.mark.parametrize("auxiliary", [True, False])
def test_googlenet_with_and_without_auxiliary_heads(tmp_path, auxiliary):
    models = pytest.importorskip("torchvision.models")
    options = {"transform_input": True, "init_weights": False, "aux_logits": auxiliary}
    network = models.googlenet(num_classes=3, **options).eval()
    torch.save(network.state_dict(), tmp_path / "w.pt")
    loaded = load_with_notes("torchvision:googlenet", weights=tmp_path / "w.pt")
    x = torch.rand(1, 3, 64, 64)
    torch.testing.assert_close(loaded.model.network(x), network(x))
    assert any("aux1" in note for note in loaded.notes) == auxiliary


def test_a_swag_vit_is_built_for_its_larger_images(tmp_path, monkeypatch):
    vit = pytest.importorskip("torchvision.models.vision_transformer")
    full_size = vit.VisionTransformer

    def tiny(**options):
        return full_size(**options | {"num_layers": 1, "num_heads": 1, "hidden_dim": 4, "mlp_dim": 4})

    monkeypatch.setattr(vit, "VisionTransformer", tiny)
    network = vit.vit_b_16(image_size=384).eval()
    torch.nn.init.normal_(network.heads.head.weight)
    torch.save(network.state_dict(), tmp_path / "w.pt")
    model = load_model("torchvision:vit_b_16.IMAGENET1K_SWAG_E2E_V1", weights=tmp_path / "w.pt")
    x, _ = seen_by(model, tmp_path, "n01443537")
    transform = vit.ViT_B_16_Weights.IMAGENET1K_SWAG_E2E_V1.transforms()
    torch.testing.assert_close(model(x), network(transform(PHOTO)[None]))


def test_a_densenet_takes_the_keys_of_its_published_file(tmp_path):
    state = pytest.importorskip("torchvision.models").densenet121().state_dict()
    dotted = {re.sub(r"(layer\d+\.(norm|conv))", r"\1.", key): value for key, value in state.items()}
    torch.save({key: value for key, value in dotted.items() if "tracked" not in key}, tmp_path / "w.pt")
    model = load_model("torchvision:densenet121", weights=tmp_path / "w.pt")
    torch.testing.assert_close(model.network.state_dict(), state)
