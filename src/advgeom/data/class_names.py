"""Finding a data set's classes by name among the outputs of a model."""

import difflib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch

from advgeom.core.errors import AdvgeomError
from advgeom.data.dataset import Data, renumbered, used_classes, with_notes

WORDNET_ID = re.compile(r"n\d{8}(?!\d)")


@cache
def imagenet() -> dict[str, str]:
    """Give the names of ImageNet's 1,000 classes in their usual order, by WordNet id."""
    lines = Path(__file__).with_name("imagenet.txt").read_text(encoding="utf-8").splitlines()
    return dict(line.split(" ", 1) for line in lines if not line.startswith("#"))


def match_names(data: Data, outputs: int, names: Sequence[str] | None) -> Data | None:
    """Renumber the classes by finding each among the `names` of a model's outputs.

    A class is found by its name, by one of the synonyms that commas divide, or by its WordNet id. A model
    with 1,000 outputs and no names is taken for an ImageNet model if the classes are a part of ImageNet's.

    The result is None if names cannot decide and do not contradict the data's own indices either. A
    class that should have been found, and is missing or fits twice, is an `AdvgeomError`.
    """
    if names is not None and len(names) != outputs:
        raise AdvgeomError(
            f"There are {len(names)} class names for {outputs} outputs. Give one for each, in order."
        )
    if names is None and (data.numbered or len(data.classes) == outputs):
        return None
    lookup = _Lookup(names, outputs)
    found = {index: lookup.find(data.classes[index]) for index in used_classes(data)}
    unclear = [index for index, places in found.items() if len(places) != 1]
    if not unclear:
        table = torch.zeros(len(data.classes), dtype=torch.int64)
        table[list(found)] = torch.tensor([places[0] for places in found.values()])
        matched = renumbered(data, table, lookup.names)
        if names is None:
            return with_notes(matched, "The model has 1,000 outputs, which are taken for ImageNet's classes.")
        if not torch.equal(matched.y_test, data.y_test):
            return with_notes(matched, "The classes are numbered by their places among the model's names.")
        return matched

    recognised = [index for index, places in found.items() if places]
    if names is None:  # Only ImageNet's classes can be recognised.
        doubtful = 2 * len(recognised) > len(found)
    else:
        has_names = not all(data.classes[index].isdecimal() for index in found)
        contradicted = any(index not in found[index] for index in recognised)
        doubtful = not data.numbered or (has_names and contradicted)
    if doubtful:
        name = data.classes[unclear[0]]
        raise AdvgeomError(
            f"The class {name!r} {lookup.explain(name)}. Name it as the model does or by its index, "
            "or give the names of the model's outputs, in order, with --classes."
        )
    return None


class _Lookup:
    """An index of a model's class names, which finds a name by the strictest spelling that fits any.

    The four spellings are the exact name, the plain name, the plain first synonym, and any plain synonym.
    """

    def __init__(self, names: Sequence[str] | None, outputs: int) -> None:
        self.names = list(names or ())
        self.wordnet: dict[str, int] = {}
        self.spellings: list[dict[str, set[int]]] = [defaultdict(set) for _ in range(4)]
        self._add(self.names)
        if outputs == len(imagenet()):
            usual = list(imagenet().values())
            alike = sum(
                _first_synonym(a) == _first_synonym(b) for a, b in zip(self.names, usual, strict=False)
            )
            if names is None or 2 * alike > outputs:
                self._add(usual)
                self.names = self.names or usual
                self.wordnet = {key: index for index, key in enumerate(imagenet())}

    def _add(self, names: Sequence[str]) -> None:
        exact, plain, first, synonyms = self.spellings
        for index, name in enumerate(names):
            exact[name].add(index)
            plain[_plain(name)].add(index)
            first[_first_synonym(name)].add(index)
            for synonym in name.split(","):
                synonyms[_plain(synonym)].add(index)

    def find(self, name: str) -> list[int]:
        """List the outputs that `name` may mean."""
        wordnet_id = WORDNET_ID.match(name)
        if wordnet_id and wordnet_id[0] in self.wordnet:
            return [self.wordnet[wordnet_id[0]]]
        exact, *looser = self.spellings
        if name in exact:
            return sorted(exact[name])
        key = _plain(name)
        return next((sorted(spelling[key]) for spelling in looser if key in spelling), [])

    def explain(self, name: str) -> str:
        """Say why `name` does not mean exactly one output."""
        if places := self.find(name):
            return f"could be any of the model's classes {places}"
        near = difflib.get_close_matches(name, self.names, n=3, cutoff=0.4) or self.names[:3]
        return f"is not among the model's, which include {', '.join(map(repr, near))}"


def _plain(name: str) -> str:
    """Remove case, spaces, and the marks that folder names put in place of spaces."""
    return re.sub(r"(?<=\w)-|[\s_,'./]", "", unicodedata.normalize("NFKC", name).casefold())


def _first_synonym(name: str) -> str:
    return _plain(name.split(",")[0])
