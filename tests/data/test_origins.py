"""Every input can be found again in its source, whatever was skipped, shuffled or split."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, Subset, SubsetRandomSampler, TensorDataset

from advgeom import data

X, Y = torch.arange(20.0)[:, None], torch.arange(20) % 3


def named_values(loaded):
    """Pair each input's name with its first value, in both splits."""
    names = loaded.origins("train") + loaded.origins("test")
    values = torch.cat([loaded.x_train[:], loaded.x_test[:]]).flatten(1)[:, 0].tolist()
    return list(zip(names, values, strict=True))


def test_rows_are_named_by_their_line_in_the_file(tmp_path):
    lines = ["My survey", "", "id,line,b,label", ",,,"]
    for row in range(12):
        label = '"two\nlines"' if row % 4 == 1 else "one"
        lines += f"k{len(lines) + 1},{len(lines) + 1},0,{label}\n".split("\n")
    (tmp_path / "t.csv").write_text("\n".join(lines))
    pairs = named_values(data.load(tmp_path / "t.csv"))
    assert len(pairs) == 12 and all(
        name == f"t.csv, line {line:.0f} (id k{line:.0f})" for name, line in pairs
    )


def test_two_files_keep_their_own_names(tmp_path):
    (tmp_path / "train.csv").write_text("a,label\n1,0\n2,1\n")
    (tmp_path / "test.csv").write_text("a,label\n\n3,0\n")
    assert named_values(data.load(tmp_path)) == [
        ("train.csv, line 2", 1),
        ("train.csv, line 3", 2),
        ("test.csv, line 3", 3),
    ]


def test_a_shuffled_frame_is_named_by_its_index():
    frame = pd.DataFrame({"a": X[:, 0], "label": Y}).sample(frac=1, random_state=0)
    assert all(name == f"index {value:.0f}" for name, value in named_values(data.load(frame)))
    assert data.load(frame.set_axis([7] * 20)).origins("train", [0])[0].startswith("index 7 (position ")


def test_images_are_named_by_their_path_within_the_folder(tmp_path):
    for shade in range(10):
        (folder := tmp_path / "only" / "ab"[shade % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2), shade).save(folder / f"{shade}.png")
    for name, value in named_values(data.load(tmp_path)):
        shade = round(255 * value)
        assert name == f"only/{'ab'[shade % 2]}/{shade}.png"


PLAIN = TensorDataset(X, Y)
SOURCES = {
    "arrays": (X, Y),
    "subsets": (Subset(Subset(PLAIN, range(19, 4, -1)), [3, 0, 7]), Subset(PLAIN, [4, 1])),
    "shuffled": DataLoader(Subset(PLAIN, range(5, 20)), 4, shuffle=True),
    "sampled": DataLoader(PLAIN, 4, sampler=SubsetRandomSampler(range(6, 20))),
}


@pytest.mark.parametrize("form", SOURCES)
def test_arrays_and_data_sets_are_named_by_their_first_place(form):
    assert all(
        re.fullmatch(f"(row|item) {value:.0f}", name)
        for name, value in named_values(data.load(SOURCES[form]))
    )


class Files(Dataset):
    """A data set that lists its files as an ImageFolder does, and may yield a text with each."""

    root, find_classes = "/home/me/pets/train", None

    def __init__(self, text=None):
        self.samples = [(f"{self.root}/cat/{row}.png", 0) for row in range(20)]
        self.text = text

    def __len__(self):
        return 20

    def __getitem__(self, row):
        return (X[row], Y[row], *([self.text.format(row)] if self.text else []))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (None, "train/cat/{}.png"),
        ("/home/me/cat/{}.png", "cat/{}.png"),
        ("C:\\Users\\me\\cat\\{}.png", "cat/{}.png"),
        ("A private remark on {}.", "train/cat/{}.png"),
    ],
)
def test_no_name_is_an_absolute_path_or_other_text(text, expected):
    loaded = data.load(DataLoader(Subset(Files(text), range(19, 2, -1)), 4))
    assert all(name == expected.format(round(value)) for name, value in named_values(loaded))


def test_names_are_never_those_of_other_inputs():
    loaded = data.load((X, Y))
    fewer = replace(loaded, x_test=loaded.x_test[2:], y_test=loaded.y_test[2:])
    assert fewer.origins() == ["test row 0", "test row 1"]
    assert loaded.origins("test", np.array([False, True, False, False])) == loaded.origins()[1:2]


def test_only_data_sets_known_by_name_count_as_published(tmp_path):
    np.savez(tmp_path / "digits.npz", x_train=X, y_train=Y, x_test=X, y_test=Y)
    assert data.load("digits").published and not data.load(tmp_path / "digits.npz").published
