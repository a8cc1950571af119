"""The options that `audit` and `compare` share, declared once for both commands."""

import inspect
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields
from functools import wraps
from typing import Annotated, Any

from typer import Option

from advgeom.cli import options
from advgeom.cli.rules import RuleOptions


@dataclass(frozen=True)
class EvaluationOptions(RuleOptions):
    """The shared options, as they stand on the command line."""

    mean: options.Mean = None
    std: options.Std = None
    shape: options.Shape = None
    classes: Annotated[
        str | None,
        Option(metavar="NAMES", help="The model's classes in order: with commas, or a file of lines."),
    ] = None
    label: options.Label = None
    effort: Annotated[float | None, Option(help="Scales how long the attacks search.  [default: 1]")] = None
    levels: Annotated[int | None, Option(help="Values per feature; 256 keeps examples 8-bit.")] = None
    eot_samples: Annotated[
        int | None,
        Option(metavar="N", help="Passes per gradient of a stochastic model (EOT).  [default: 16]"),
    ] = None
    dropout: Annotated[bool, Option("--dropout", help="Keep dropout on, as in Monte Carlo dropout.")] = False
    reject: Annotated[
        str | None,
        Option(metavar="CLASS", help="The class with which the model declines to answer. It fools nobody."),
    ] = None
    multi_label: Annotated[
        bool, Option("--multi-label", help="Read each score as a label that is present or not.")
    ] = False
    threshold: Annotated[
        float | None,
        Option(help="The score above which a label is present.  [default: 0, or 0.5 for probabilities]"),
    ] = None
    references: Annotated[
        int | None,
        Option(help="Training inputs for the trace; 0 skips it.  [default: all, or fewer for a large model]"),
    ] = None
    k: Annotated[int | None, Option(help="Neighbours.  [default: 100, or less for small classes]")] = None
    output: Annotated[
        str | None, Option(metavar="KEY", help="Index or key of the scores, if the model returns several.")
    ] = None
    batch_size: Annotated[int | None, Option(help="Inputs per pass.  [default: by the model's size]")] = None
    device: options.Device = "auto"
    seed: options.Seed = 0

    def keywords(self) -> dict[str, Any]:
        """Parse the options into the keywords of `advgeom.audit` and `advgeom.compare`."""
        left_out = {field.name for field in fields(RuleOptions)}
        if self.effort is None:  # Each function then takes its own default, which `--time` may choose.
            left_out.add("effort")
        return {name: value for name, value in asdict(self).items() if name not in left_out} | {
            **options.reading(self.mean, self.std, self.shape, self.label),
            **self.rule_keywords(),
            "reject": options.index_or_name(self.reject),
            "output": options.index_or_name(self.output),
        }


def with_evaluation_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the fields of `EvaluationOptions` as options, in place of its parameter `evaluation`.

    Typer reads a command's options from its signature, and has no way to share a group of them.
    """
    shared = inspect.signature(EvaluationOptions).parameters
    parameters = []
    for name, parameter in inspect.signature(command).parameters.items():
        for one in shared.values() if name == "evaluation" else [parameter]:
            parameters.append(one.replace(kind=inspect.Parameter.KEYWORD_ONLY))

    @wraps(command)
    def run(**given: Any) -> None:
        evaluation = EvaluationOptions(**{name: given.pop(name) for name in shared})
        command(evaluation=evaluation, **given)

    vars(run)["__signature__"] = inspect.Signature(parameters)
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
