"""A copy of a user's model in the form in which the training loop takes it."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Self

import torch
from torch import Tensor, nn

from advgeom.core.errors import AdvgeomError, cause
from advgeom.core.seeding import seeded
from advgeom.core.storage import copied
from advgeom.models.borrowing import placement
from advgeom.models.classifier import Classifier, OpenClassifier
from advgeom.models.optimised_copy import ViewAsReshape
from advgeom.training.checkpoints import Weights
from advgeom.training.loop import channels_last

HALF_TYPES = (torch.float16, torch.bfloat16)
LAYOUT_ROUNDING = 1e-3  # The share of their size by which another memory layout may change the logits.


class Trainee(nn.Module):
    """A copy of a classifier that returns logits, whatever form its own output has.

    Frozen weights stay frozen, and a frozen batch norm keeps its statistics. If all weights are frozen, the
    model was only prepared for inference, and all of them learn. Half precision would round the steps away,
    so such a model learns in float32.

    Parameters
    ----------
    classifier
        The open classifier, which is left as it is.
    frozen
        For each of its parameters, whether the user had frozen it. Borrowing hides that.
    """

    def __init__(self, classifier: OpenClassifier, frozen: list[bool]) -> None:
        super().__init__()
        assert isinstance(classifier.model, nn.Module)
        if classifier.multi_label or not classifier.read.has_scores:
            raise AdvgeomError(
                "harden needs a model that returns a score for each class, of which one is right. It cannot "
                "train a multi-label model, or one that returns only its predicted class."
            )
        self.model = copy_of(classifier.model)
        self.read = classifier.read
        self.deployed = classifier.with_options(model=copy_of(classifier.model), surrogate=None)
        self.replaces_views = False
        self.evaluating: list[nn.Module] = []
        if classifier.dtype in HALF_TYPES:
            self.model.float()
        for weight, is_frozen in zip(self.model.parameters(), frozen, strict=True):
            weight.requires_grad_(weight.is_floating_point() and (all(frozen) or not is_frozen))
        self.evaluating += filter(_has_frozen_statistics, self.model.modules())

    def forward(self, x: Tensor) -> Tensor:
        with ViewAsReshape() if self.replaces_views else nullcontext():
            return self.read(self.model, x.clone()).logits  # The model may write to its input.

    def judge(self) -> Classifier:
        """Return the user's classifier with the present weights, in its own number type and layout."""
        Weights(self.deployed.model).load_state_dict(Weights(self.model).state_dict())
        return self.deployed

    def train(self, mode: bool = True) -> Self:
        """Set the mode of every module but those that must stay in evaluation mode."""
        super().train(mode)
        for part in self.evaluating:
            part.training = False
        return self

    @contextmanager
    def prepared(self, sample: Tensor) -> Iterator[None]:
        """Check that the model can learn, and keep it in its fastest memory layout inside the block."""
        sample = sample.to(*placement(self, sample))
        try:
            expected = self._first_step(sample)
        except RuntimeError as error:
            raise AdvgeomError(
                f"The model cannot be trained ({cause(error)}). Pass a module whose output autograd can "
                "follow back to its weights, in training mode too."
            ) from error
        with ExitStack() as stack:
            stack.enter_context(channels_last(self))
            if not any(self._agrees(sample, expected, replace_views) for replace_views in (False, True)):
                self.replaces_views = False
                stack.close()
            yield

    def _first_step(self, sample: Tensor) -> Tensor:
        """Try a step. If the output has another form in training mode, only single layers enter it."""
        try:
            return self._try_step(sample)
        except AdvgeomError:  # A network with an auxiliary head returns that too.
            self.evaluating += [part for part in self.model.modules() if list(part.children())]
            return self._try_step(sample)

    def _agrees(self, sample: Tensor, expected: Tensor, replace_views: bool) -> bool:
        self.replaces_views = replace_views
        try:
            logits = self._try_step(sample)
        except RuntimeError:
            return False
        return bool((logits - expected).abs().max() <= LAYOUT_ROUNDING * expected.abs().max())

    def _try_step(self, sample: Tensor) -> Tensor:
        """Run both passes in training mode without changing anything, and return the logits of evaluation."""
        saved = copied(dict(self.named_buffers()))
        try:
            with seeded(0), torch.enable_grad():
                self.train()(sample).logsumexp(1).sum().backward()
        finally:
            self.zero_grad()
            for name, values in saved.items():
                self.get_buffer(name).data = values.to(self.get_buffer(name).device)
        with seeded(0), torch.no_grad():
            return self.eval()(sample).nan_to_num(0, 0, 0)


def copy_of(module: nn.Module) -> nn.Module:
    """Return a deep copy that can be trained, even if the caller is in inference mode."""
    try:
        with torch.inference_mode(False), torch.no_grad():  # TorchScript's copies would stay in the graph.
            other = copy.deepcopy(module)
    except (RuntimeError, TypeError) as error:
        raise AdvgeomError(
            f"The model cannot be copied ({cause(error)}), and only a copy is trained. Remove what "
            "copy.deepcopy refuses, such as open files and activations that the module has kept."
        ) from error
    for copied_weight, weight in zip(other.parameters(), module.parameters(), strict=True):
        copied_weight.requires_grad_(weight.requires_grad)
    return other


def _has_frozen_statistics(part: nn.Module) -> bool:
    weights = list(part.parameters(recurse=False))
    has_statistics = getattr(part, "running_mean", None) is not None
    return has_statistics and bool(weights) and not any(weight.requires_grad for weight in weights)
