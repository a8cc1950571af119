"""Finding a model's state dict in a checkpoint, and loading it.

A checkpoint may hold several sets of weights, each under some keys of nested dicts and some prefix, such as
Lightning's "model.". The set with most of the model's keys is used. What lies beside it is skipped only if
it cannot be a layer of the model, so that the checkpoint of a larger model is refused.
"""

import copy
import re
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from advgeom.core.errors import AdvgeomError
from advgeom.core.private_api import module_versions, set_module_versions
from advgeom.loading.checkpoints import unbuilt_objects

StateDict = dict[str, Tensor]
Location = tuple[str, ...]

MAX_NESTING = 2  # dicts around a state dict: enough for {"ema": {"state_dict": ...}}
NAMED_KEYS = 6  # keys that a sentence lists before it only counts the rest
MAX_CAUSE_LENGTH = 160  # characters of each line of torch's error, which lists every key that does not fit

# Where training scripts save the model itself, as opposed to a teacher or an average beside it.
USUAL_KEYS = ("state_dict", "model", "model_state_dict", "net")
# What data parallelism and torch.compile add to a key.
WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.")
# The remaining patterns match whole words of a name, whatever separates them.
AVERAGE = re.compile(r"(?<![a-z])(ema|swa|averaged|shadow)(?![a-z])", re.IGNORECASE)
NORMALISATION = re.compile(r"(?<![a-z])(mean|std|mu|sigma)s?(?![a-z])", re.IGNORECASE)
TRAINING_ONLY = re.compile(
    r"(?<![a-z])(criteri(on|a)|loss(es)?|class_weights?|metrics?|acc(uracy)?|confusion|confmat"
    rf"|aux(logits|iliary)?|teacher|attacker|discriminator)(?![a-z])|{AVERAGE.pattern}",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class ChosenWeights:
    """The set of weights in a checkpoint that belongs to a model.

    Attributes
    ----------
    state
        The weights, under the model's own keys.
    description
        The file's name, and where in it the weights lie.
    notes
        Sentences that say which weights these are and what was left out. A plain state dict needs none.
    """

    state: StateDict
    description: str
    notes: tuple[str, ...]


@dataclass(frozen=True)
class _Candidate:
    """The entries of one dict of tensors whose keys start with `prefix`."""

    location: Location
    prefix: str
    saved: Mapping[Any, Any]
    matches: int  # how many of the model's keys it has

    @property
    def path(self) -> Location:
        return (*self.location, *self.prefix.split(".")[:-1])

    @property
    def name(self) -> str:
        return "/".join(self.path) or "the top level"

    @property
    def rank(self) -> tuple[int, bool, bool, bool]:
        """Order candidates by their fit, then trained weights before averages, then by the usual names."""
        usual = [part in USUAL_KEYS for part in self.path]
        return self.matches, not AVERAGE.search(self.name), all(usual[-1:]), all(usual)


def choose_weights(model: nn.Module, content: Any, path: Path, *, normalised: bool = False) -> ChosenWeights:
    """Find the state dict for `model` in a checkpoint.

    Parameters
    ----------
    model
        The module whose keys are sought. It is not changed.
    content
        What `read_checkpoint` returned.
    path
        The checkpoint's file, for messages.
    normalised
        Whether the caller normalises the inputs, so that a mean and std beside the weights can be skipped.

    Returns
    -------
    ChosenWeights
        The best fit. `load_weights` decides whether it fits fully.

    Raises
    ------
    AdvgeomError
        If there is no state dict, if several fit equally well, or if the checkpoint has further layers.
    """
    own_keys = {WRAPPERS.sub("", key): key for key in model.state_dict()}
    candidates = list(_candidates(content, own_keys))
    if not candidates:
        raise AdvgeomError(
            f"{path} holds no state dict{_unbuilt_clause(content)}. "
            "Save model.state_dict(), alone or in a dict."
        )
    chosen = _best(candidates, path)
    renamed, outside = _split_keys(chosen, own_keys)
    _refuse_further_layers(chosen, outside, path, normalised)
    own_modules = {key.partition(".")[0] for key in own_keys.values()}
    unused = [key for key, new in renamed.items() if _only_for_training(new.partition(".")[0], own_modules)]
    state = _state_dict(chosen.saved, {key: new for key, new in renamed.items() if key not in unused})
    if clause := _unbuilt_clause(state):
        raise AdvgeomError(
            f"The state dict in {path} holds not only tensors{clause}. Save only tensors in it."
        )
    description = f"{path.name}, under {chosen.name}" if chosen.path else path.name
    skipped = [str(key) for key in (*outside, *unused)]
    return ChosenWeights(state, description, tuple(_notes(chosen, candidates, content, skipped, path)))


def load_weights(model: nn.Module, state: StateDict, path: Path) -> None:
    """Load a state dict into `model`.

    Parameters
    ----------
    model
        The module, which is changed in place.
    state
        Its weights. Of several names for one tensor, one is enough, since safetensors saves only one.
    path
        The checkpoint's file, for messages.

    Raises
    ------
    AdvgeomError
        If a key is missing or unexpected, or a tensor has the wrong shape.
    """
    own = model.state_dict(keep_vars=True)
    saved = {id(own[key]): value for key, value in state.items() if key in own}
    complete = copy.copy(state)
    for key, tensor in own.items():
        if id(tensor) in saved:
            complete.setdefault(key, saved[id(tensor)])
    try:
        model.load_state_dict(complete)
    except (RuntimeError, TypeError, ValueError) as error:
        lines = [line.strip().rstrip(". ") for line in str(error).splitlines()]
        causes = lines[1:3] or lines  # torch's first line is only a heading
        short = [line if len(line) < MAX_CAUSE_LENGTH else f"{line[:MAX_CAUSE_LENGTH]}..." for line in causes]
        raise misfit(path, "; ".join(short)) from error


def misfit(path: Path, cause: str) -> AdvgeomError:
    """Make the error for a checkpoint of another model."""
    return AdvgeomError(f"{path} does not fit the model ({cause}). Give that model's state dict.")


def _nested_dicts(content: Any, location: Location = ()) -> Iterator[tuple[Location, Mapping[Any, Any]]]:
    if isinstance(content, Mapping) and len(location) <= MAX_NESTING:
        yield location, content
        for key, value in content.items():
            yield from _nested_dicts(value, (*location, str(key)))


def _candidates(content: Any, own_keys: Collection[str]) -> Iterator[_Candidate]:
    """Yield each dict of tensors as it is, and with each prefix behind which it has keys of the model."""
    for location, saved in _nested_dicts(content):
        if not any(isinstance(value, Tensor) for value in saved.values()):
            continue
        matches = Counter({"": 0})
        for key in _unwrapped_keys(saved).values():
            for start in (0, *(dot.end() for dot in re.finditer(r"\.", key))):
                if key[start:] in own_keys:
                    matches[key[:start]] += 1
        for prefix, count in matches.items():
            yield _Candidate(location, prefix, saved, count)


def _unwrapped_keys(saved: Mapping[Any, Any]) -> dict[Any, str]:
    """Map each key to its form without wrappers, unless two keys would then be the same."""
    unwrapped = {key: WRAPPERS.sub("", str(key)) for key in saved}
    return unwrapped if len(set(unwrapped.values())) == len(saved) else {key: str(key) for key in saved}


def _best(candidates: Sequence[_Candidate], path: Path) -> _Candidate:
    best = max(candidates, key=lambda candidate: candidate.rank)
    tied = sorted(candidate.name for candidate in candidates if candidate.rank == best.rank)
    if len(tied) > 1 and best.matches:
        raise AdvgeomError(
            f"{path} holds several sets of weights for this model, under {_listed(tied)}, or the weights "
            "of a larger model. Save the set to use on its own."
        )
    return best


def _split_keys(chosen: _Candidate, own_keys: Mapping[str, str]) -> tuple[dict[Any, str], list[Any]]:
    """Map the saved keys that have the chosen prefix to the model's keys, and list the others."""
    renamed, outside = {}, []
    for key, unwrapped in _unwrapped_keys(chosen.saved).items():
        if unwrapped.startswith(chosen.prefix):
            bare = unwrapped.removeprefix(chosen.prefix)
            renamed[key] = own_keys.get(bare, bare)
        else:
            outside.append(key)
    return renamed, outside


def _only_for_training(module: str, own_modules: Collection[str]) -> bool:
    return module not in own_modules and TRAINING_ONLY.search(module) is not None


def _refuse_further_layers(chosen: _Candidate, outside: Sequence[Any], path: Path, normalised: bool) -> None:
    """Raise if an entry outside the chosen prefix may take part in the saved model's answer.

    A layer has a matrix or a bias, or a numbered place in an `nn.Sequential`. The class weights of a loss
    and the counters of a metric have none of these.
    """
    layers, statistics = [], []
    for key in outside:
        parts = _unshared_parts(WRAPPERS.sub("", str(key)), chosen.prefix)
        if any(TRAINING_ONLY.search(part) for part in parts):
            continue
        if NORMALISATION.search(parts[-1]):
            statistics.append(str(key))
        elif getattr(chosen.saved[key], "ndim", 0) > 1 or parts[-1] == "bias" or parts[0].isdigit():
            layers.append(str(key))
    if layers:
        raise misfit(path, f"beside {chosen.name} it has further layers: {_listed(layers)}")
    if statistics and not normalised:
        raise AdvgeomError(
            f"{path} holds a normalisation that the model lacks ({_listed(statistics)}). "
            "Pass its values as --mean and --std, or build it into the model."
        )


def _unshared_parts(key: str, prefix: str) -> list[str]:
    """Split a key at its dots, and drop the leading parts that it has in common with `prefix`."""
    parts = key.split(".")
    for shared in prefix.split("."):
        if len(parts) == 1 or parts[0] != shared:
            break
        del parts[0]
    return parts


def _state_dict(saved: Mapping[Any, Any], renamed: Mapping[Any, str]) -> StateDict:
    """Rename the saved entries, and with them the version by which some modules read their weights."""
    state = OrderedDict((new, saved[old]) for old, new in renamed.items())
    saved_versions = module_versions(saved)
    versions: dict[str, Any] = {}
    for key, new in renamed.items():
        old = str(key)
        while new:
            old = old.rpartition(".")[0]
            new = new.rpartition(".")[0]
            versions.setdefault(new, dict(saved_versions.get(old, {})))
    set_module_versions(state, versions)
    return state


def _notes(
    chosen: _Candidate, candidates: Sequence[_Candidate], content: Any, skipped: Sequence[str], path: Path
) -> Iterator[str]:
    others = [one.name for one in candidates if one is not chosen and one.matches == chosen.matches]
    # Some libraries save their average as a list, which has no keys to match.
    averages = [str(key) for key in content if AVERAGE.search(str(key)) and key not in chosen.path]
    averages = [key for key in averages if isinstance(content[key], Mapping | list)]
    others += [key for key in averages if not any(name.split("/")[0] == key for name in others)]
    if chosen.path or others:
        yield f"The weights are those under {_with_kind(chosen.name)} in {path.name}."
    if others:
        yield (
            f"{path.name} also holds weights under {_listed([_with_kind(name) for name in others])}, which "
            "were not used. To use those, save them on their own."
        )
    if skipped:
        yield f"These entries of {path.name} are not part of the model and were skipped: {_listed(skipped)}."


def _with_kind(name: str) -> str:
    return f"{name} (a moving average, EMA)" if AVERAGE.search(name) else name


def _unbuilt_clause(content: Any) -> str:
    names = sorted(set(unbuilt_objects(content)))
    return f", but objects that could run code when opened ({_listed(names)})" if names else ""


def _listed(names: Sequence[str]) -> str:
    shown = list(names[:NAMED_KEYS])
    if len(names) > NAMED_KEYS:
        shown.append(f"{len(names) - NAMED_KEYS} more")
    return f"{', '.join(shown[:-1])} and {shown[-1]}" if len(shown) > 1 else shown[0]
