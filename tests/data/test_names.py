from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from advgeom import AdvgeomError
from advgeom.data import Data
from advgeom.data.class_names import imagenet
from advgeom.data.dataset import Doubts
from advgeom.loading.class_matching import match_classes

LONG = list(imagenet().values())
SHORT = [name.split(",")[0] for name in LONG]


def aligned(classes, count, names, numbered=False):
    x, y = torch.zeros(len(classes), 1), torch.arange(len(classes))
    data = replace(
        Data.from_arrays(x, y, x, y, classes=classes),
        numbered=numbered,
        doubts=Doubts(class_order=not numbered),
    )
    return match_classes(data, SimpleNamespace(classes=count, class_list=None, multi_label=False), names)


@pytest.mark.parametrize("names", [None, LONG, SHORT])
def test_an_imagenet_subset_by_id_or_by_name(names):
    classes = ["n01440764", "n03888257-parachute", "Golf_Ball", "English springer spaniel", "cardigan"]
    found = aligned(classes, 1000, names)
    assert found.y_test.tolist() == found.y_train.tolist() == [0, 701, 574, 217, 474]
    assert found.classes[701].startswith("parachute")


def test_a_models_own_names_decide():
    assert aligned(["Cat", "e\N{COMBINING ACUTE ACCENT}lan"], 3, ["élan", "dog", "cat"]).y_test.tolist() == [
        2,
        0,
    ]
    assert aligned(["0", "1", "2"], 3, ["2", "0", "1"], numbered=True).y_test.tolist() == [1, 2, 0]
    numbered = aligned(["0", "1"], 3, ["x", "y", "z"], numbered=True)
    assert (numbered.y_test.tolist(), numbered.classes) == ([0, 1], ("x", "y", "z"))


def test_without_names_the_sorted_order_stands_and_a_doubt_is_noted():
    whole, part = (aligned(["cat", "dog"], outputs, None) for outputs in (2, 3))
    assert whole.y_test.tolist() == [0, 1] and "in text order: cat, dog" in whole.notes[0]
    assert part.classes == ("cat", "dog", "2") and "2 classes and the model 3" in part.notes[0]


@pytest.mark.parametrize(
    ("classes", "count", "names", "message"),
    [
        (["crane", "tench"], 1000, LONG, r"any of the model's classes \[134, 517\]"),
        (["goldfsh", "tench", "stingray"], 1000, None, "'goldfsh' is not among"),
        (["n01440764"], 1000, [f"bird {i}" for i in range(1000)], "is not among"),
        (["cat", "dogs"], 2, ["dog", "cat"], "'dogs' is not among .*'dog'"),
        (["cat", "dog"], 3, ["cat", "dog"], "2 class names for 3 outputs"),
    ],
)
def test_no_class_is_guessed(classes, count, names, message):
    with pytest.raises(AdvgeomError, match=message):
        aligned(classes, count, names)


def test_names_that_all_differ_are_not_taken_in_sorted_order():
    with pytest.raises(AdvgeomError, match="'birds' is not among"):
        aligned(["birds", "cats", "dogs"], 3, ["bird", "dog", "cat"])


def test_a_sources_own_indices_stand_only_where_no_name_contradicts_them():
    with pytest.raises(AdvgeomError, match="'horses' is not among"):
        aligned(["cat", "dog", "horses"], 4, ["dog", "cat", "horse", "bird"], numbered=True)
    found = aligned(["top", "boot"], 2, ["shirt", "boot"], numbered=True)
    assert found.y_test.tolist() == [0, 1] and "differently" in found.notes[0]
