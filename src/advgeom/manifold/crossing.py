"""Deciding where an example has crossed to the predicted class, against the clean control.

In early layers the classes overlap, and many clean inputs lie among another class too. An example that
lies there says nothing about the attack, so a layer counts only if the clean input is in its own class.
"""

from torch import Tensor

EVEN_SHARE = 0.5  # of the neighbours: with more, a class has the point on its side


def clean_in_class(ratio: Tensor, clean_ratio: Tensor, unperturbed: Tensor | None = None) -> Tensor:
    """Say for each example and layer whether its clean input is on its own class's side.

    That is measured where the row has a control, and where the example is its own clean input. The other
    rows follow the controls, which are a random sample. For them a layer counts if most controlled examples
    that are across there have their clean input in its class, or if no clean control is outside its class.
    So without any control, every layer counts.

    Parameters
    ----------
    ratio, clean_ratio
        `Trace.ratio` of the examples and of the clean control, each (n, layers). Rows without one are NaN.
    unperturbed
        Which examples equal their clean input, if that is known. They have no say about the other rows.
    """
    measured = clean_ratio.isfinite()
    in_class = clean_ratio > EVEN_SHARE
    sampled = measured if unperturbed is None else measured & ~unperturbed[:, None]
    across = sampled & (ratio < EVEN_SHARE)
    mostly_by_attack = (across & in_class).sum(0) > (across & ~in_class).sum(0)
    never_outside = ~(sampled & ~in_class).any(0)
    result = in_class.where(measured, mostly_by_attack | never_outside)
    return result if unperturbed is None else result.where(~unperturbed[:, None], ratio > EVEN_SHARE)


def first_lasting(across: Tensor) -> Tensor:
    """Return the column from which each row of a mask stays true to its end, or -1 if it ends false."""
    lasting = across.flip(1).cumprod(1).sum(1)
    return (across.shape[1] - lasting).masked_fill(lasting == 0, -1)
