"""Numbering a data set's classes as a model numbers its outputs."""

import difflib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch

from advgeom.core.errors import AdvgeomError
from advgeom.data.dataset import Data


@cache
def imagenet() -> dict[str, str]:
    """The names of ImageNet's 1,000 classes in their usual order, by WordNet id."""
    lines = Path(__file__).with_name("imagenet.txt").read_text(encoding="utf-8").splitlines()
    return dict(line.split(" ", 1) for line in lines if not line.startswith("#"))


def align(data: Data, count: int, names: Sequence[str] | None, notes: list[str]) -> Data:
    """`data` with the indices and names of a model with `count` outputs, which may have `names`.

    A class is found by its name, by one of the synonyms that commas divide, or by its WordNet id. A model
    with 1,000 outputs and no names is taken for an ImageNet model if the classes are a part of ImageNet's.
    """
    if names is not None and len(names) != count:
        raise AdvgeomError(
            f"There are {len(names)} class names for {count} outputs. Give one for each, in order."
        )
    if names is None and len(data.classes) == count:
        return data
    used = torch.cat([data.y_train, data.y_test]).unique().tolist()
    lookup = _Lookup(names, count)
    found = {i: lookup.find(data.classes[i]) for i in used}
    if all(len(places) == 1 for places in found.values()) and (names is not None or not data.numbered):
        table = torch.zeros(len(data.classes), dtype=torch.int64, device=data.y_test.device)
        table[used] = table.new_tensor([places[0] for places in found.values()])
        known = tuple(imagenet().values() if names is None else names)
        return replace(
            data, y_train=table[data.y_train], y_test=table[data.y_test], classes=known, numbered=True
        )

    matched = [i for i in used if found[i]]
    named = not all(data.classes[i].isdecimal() for i in used)
    if names is None:  # only ImageNet's classes can be recognised
        doubtful = not data.numbered and 2 * len(matched) > len(used)
    else:
        doubtful = not data.numbered or (named and any(i not in found[i] for i in matched))
    if doubtful:
        name = data.classes[next(i for i in used if len(found[i]) != 1)]
        raise AdvgeomError(
            f"The class {name!r} {lookup.explain(name)}. Name it as the model does or by its index, "
            "or give the names of the model's outputs, in order, with --classes."
        )
    if names is not None and named:
        notes.append("The data and the model name their classes differently. The data's indices are used.")
    if not data.numbered and len(data.classes) != count:
        notes.append(
            f"The data names {len(data.classes)} classes and the model has {count}. They are numbered from 0 "
            "in sorted order; if the model numbers them otherwise, give --classes."
        )
    if names is not None and all(name.isdecimal() for name in data.classes):
        return replace(data, classes=tuple(names))
    return replace(data, classes=(*data.classes, *map(str, range(len(data.classes), count)))[:count])


class _Lookup:
    """Finds a name among a model's classes, by the strictest spelling that any of them has."""

    def __init__(self, names: Sequence[str] | None, count: int) -> None:
        self.names, self.ids = list(names or ()), dict[str, int]()
        spellings = [self.names]
        if count == len(imagenet()):
            usual = list(imagenet().values())
            alike = sum(_first(a) == _first(b) for a, b in zip(self.names, usual, strict=False))
            if names is None or 2 * alike > count:
                spellings.append(usual)
                self.names, self.ids = self.names or usual, {key: i for i, key in enumerate(imagenet())}
        self.tiers: list[dict[str, set[int]]] = [defaultdict(set) for _ in range(4)]
        for spelling in spellings:
            for i, name in enumerate(spelling):
                forms = [name], [_plain(name)], [_first(name)], map(_plain, name.split(","))
                for tier, keys in zip(self.tiers, forms, strict=True):
                    for key in keys:
                        tier[key].add(i)

    def find(self, name: str) -> list[int]:
        if (key := re.match(r"n\d{8}(?!\d)", name)) and key[0] in self.ids:
            return [self.ids[key[0]]]
        keys = name, *[_plain(name)] * 3
        return sorted(next((tier[k] for tier, k in zip(self.tiers, keys, strict=True) if k in tier), ()))

    def explain(self, name: str) -> str:
        if places := self.find(name):
            return f"could be any of the model's classes {places}"
        near = difflib.get_close_matches(name, self.names, n=3, cutoff=0.4) or self.names[:3]
        return f"is not among the model's, which include {', '.join(map(repr, near))}"


def _plain(name: str) -> str:
    """Without case, spaces and the marks that folder names put in their place."""
    return re.sub(r"(?<=\w)-|[\s_,'./]", "", unicodedata.normalize("NFKC", name).casefold())


def _first(name: str) -> str:
    return _plain(name.split(",")[0])
