"""Files as users have them, for the commands. Each is written on first use, and kept in `subjects.FOLDER`."""

import warnings

import pandas as pd
import photo_folder
import subjects
import torch
from sklearn.ensemble import HistGradientBoostingClassifier


def write_table(path):
    data = subjects.load_data("table")
    pd.DataFrame(data.x_train.numpy()).add_prefix("f").assign(label=data.y_train).to_csv(path, index=False)


def write_onnx(path):
    example = subjects.data("fashion").x_test[:1]
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(subjects.model("fashion"), (example,), path, verbose=False, external_data=False)


WRITERS = {"table.csv": write_table, "fashion.onnx": write_onnx, "photos": photo_folder.write}


def file(name):
    """Return the path of one of those files, or else of a model of `subjects`."""
    if name not in WRITERS:
        return subjects.file(name)
    if not (path := subjects.FOLDER / name).exists():
        WRITERS[name](path)
    return path


def trees():
    """Return an estimator for table.csv, as the factory that `advgeom audit` calls."""
    data = subjects.load_data("table")
    return HistGradientBoostingClassifier(max_iter=10, random_state=0).fit(
        data.x_train[:5000], data.y_train[:5000]
    )
