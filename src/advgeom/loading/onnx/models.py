"""The two forms of a loaded ONNX file: a module that returns scores, and an estimator that returns labels."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from advgeom.core.private_api import has_forward_hooks
from advgeom.core.validation import channels_last
from advgeom.loading.onnx.conversion import Conversion
from advgeom.loading.onnx.graph import ScoreOutput
from advgeom.loading.onnx.network import Block
from advgeom.loading.onnx.runtime import Runtime, with_rows
from advgeom.models.converted import Converted, Imported

SQUASHES: dict[str | None, Callable[[Tensor], Tensor]] = {
    "Softmax": partial(torch.softmax, dim=1),
    "Sigmoid": torch.sigmoid,
    None: lambda scores: scores,
}


class Outputs(dict[str, Tensor]):
    """A graph's outputs, which `output=` can select by name or by position."""

    def __missing__(self, key: Any) -> Tensor:
        if not isinstance(key, int):
            raise KeyError(key)
        return list(self.values())[key]


class OnnxModel(Converted, Block):
    """An ONNX graph whose values come from ONNX Runtime, and whose gradients and layers from its conversion.

    A softmax or sigmoid at the graph's end is applied here, in torch. It changes no class, and attacks need
    the logits before it, which do not saturate.

    Parameters
    ----------
    runtime
        Computes each of the different `source` values of `scores`.
    scores
        The outputs to return.
    conversion
        Computes the same in torch, or is None for a graph without gradients.
    """

    def __init__(
        self, runtime: Runtime, scores: Sequence[ScoreOutput], conversion: Conversion | None
    ) -> None:
        super().__init__()
        self.runtime = runtime
        self.scores = list(scores)
        self.sources = list(dict.fromkeys(one.source for one in scores))
        self.input_shape = (runtime.inputs[0].shape or ())[1:]
        self.image_shape = _as_image(self.input_shape)
        self.converted = conversion is not None
        if conversion is not None:
            # A model's first weight tells in which type it takes its inputs, and on which device.
            like = torch.from_numpy(np.zeros(1, runtime.inputs[0].dtype))
            self.like_inputs = nn.Parameter(like, requires_grad=False)
            self.add_graph(conversion.steps)
        self.eval()

    def forward(self, x: Tensor, *further: Tensor) -> Tensor | Outputs:  # type: ignore[override]
        names = [wanted.name for wanted in self.runtime.inputs]
        if 1 + len(further) != len(names):
            raise ValueError(f"its graph takes {len(names)} inputs: {', '.join(names)}")
        inputs = [self._fitted(x), *further]
        if not self.converted or (self.uses_runtime and not self._is_followed(x)):
            results = self._answer(inputs)
        else:
            values = dict(zip(names, inputs, strict=True))
            self.run(values, len(x))
            results = [with_rows(values[name], len(x)) for name in self.sources]
            if self.uses_runtime:
                results = _WithValues.apply(partial(self._answer, inputs), *results)
        by_source = dict(zip(self.sources, results, strict=True))
        outputs = Outputs({one.name: SQUASHES[one.squash](by_source[one.source]) for one in self.scores})
        return outputs[0] if len(outputs) == 1 else outputs  # type: ignore[index]

    def _answer(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        outputs = self.runtime([one.detach().cpu().numpy() for one in inputs])
        return [torch.from_numpy(output).to(inputs[0].device) for output in outputs]

    def _is_followed(self, x: Tensor) -> bool:
        """Say whether autograd or a hook needs the conversion to run."""
        return (x.requires_grad and torch.is_grad_enabled()) or any(map(has_forward_hooks, self.modules()))

    def _fitted(self, x: Tensor) -> Tensor:
        """Bring inputs to the graph's layout where that leaves no doubt which value goes where."""
        wanted, given = self.input_shape, tuple(x.shape[1:])
        if not wanted or _fits(given, wanted):
            return x
        if len(given) == 3 and _fits((*given[1:], given[0]), wanted):
            return x.permute(0, 2, 3, 1)
        if math.prod(given) == math.prod(side or 0 for side in wanted):
            ours, theirs = ([side for side in shape if side != 1] for shape in (given, wanted))
            if ours == theirs or {len(ours), len(theirs)} == {1, 2}:  # a gray image and its flat row
                return x.reshape(len(x), *wanted)  # type: ignore[arg-type]
        sides = ", ".join(str(side or "any") for side in wanted)
        raise ValueError(f"its graph takes inputs of shape (n, {sides})")


def _fits(shape: Sequence[int], wanted: Sequence[int | None]) -> bool:
    return len(shape) == len(wanted) and all(b in (a, None) for a, b in zip(shape, wanted, strict=True))


def _as_image(shape: tuple[Any, ...]) -> tuple[int, ...] | None:
    """Return the (channels, height, width) of a graph that takes images of one size."""
    if len(shape) != 3 or None in shape:
        return None
    shape = (shape[2], *shape[:2]) if channels_last(shape) else shape
    return shape if shape[0] in (1, 3) else None


class _WithValues(torch.autograd.Function):
    """Returns the runtime's values, and hands their gradients on to the conversion's."""

    @staticmethod
    def forward(ctx: Any, answer: Callable[[], list[Tensor]], *converted: Tensor) -> tuple[Tensor, ...]:
        return tuple(answer())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, *gradients


class OnnxEstimator(Imported):
    """An ONNX graph whose label is not simply the class of its highest score, as a scikit-learn estimator.

    Parameters
    ----------
    runtime
        Computes the labels, and then the scores if there are any.
    classes
        The labels in the order of the scores, or None if the graph lists none.
    score_method
        "predict_proba" or "decision_function", or None without scores.
    """

    def __init__(self, runtime: Runtime, classes: Sequence[Any] | None, score_method: str | None) -> None:
        self.runtime = runtime
        self.classes_ = classes
        if score_method is not None:
            setattr(self, score_method, self._scores)
        if (
            len(runtime.inputs) > 1
        ):  # A pipeline that was fitted on a data frame has an input for each column.
            self.feature_names_in_ = [wanted.name for wanted in runtime.inputs]

    def predict(self, table: Any) -> np.ndarray:
        """Return the label of each row of an array or a data frame."""
        return self._run(table)[0].reshape(len(table))

    def _scores(self, table: Any) -> np.ndarray:
        return self._run(table)[1]

    def _run(self, table: Any) -> list[np.ndarray]:
        if len(self.runtime.inputs) == 1:
            return self.runtime([np.asarray(table)])
        columns = [(np.asarray(table[one.name]), len(one.shape or ())) for one in self.runtime.inputs]
        return self.runtime([column[:, None] if axes == 2 else column for column, axes in columns])
