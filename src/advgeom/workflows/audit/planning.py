"""The plan of an audit that must fit a time. It is recorded, so that the run resumes and repeats."""

import json
from contextlib import suppress
from pathlib import Path

from advgeom.core.progress import console
from advgeom.core.storage import PathLike, write_atomically
from advgeom.report.words import duration
from advgeom.runtime.folder import SUMMARY
from advgeom.runtime.hashing import digest
from advgeom.runtime.resuming import WORK
from advgeom.runtime.stages import Stages
from advgeom.workflows.audit.fitting import Fitter
from advgeom.workflows.audit.options import AuditModels, AuditOptions
from advgeom.workflows.audit.time_plan import Given, TimePlan
from advgeom.workflows.evaluation.options import RunOptions
from advgeom.workflows.evaluation.setup import Subjects

EARLY_SHARE = 0.75  # of the time. A plan that expects to take less says why.


def settle_plan(
    seconds: float,
    models: AuditModels,
    subjects: Subjects,
    run_options: RunOptions,
    options: AuditOptions,
    given: Given,
    stage: Stages,
    out: PathLike | None,
) -> TimePlan:
    """Return the plan that `out` holds for this very audit, or else make one and record it there.

    The model is opened for this alone, so that the audit itself runs just as it would without a time.
    """
    with subjects.opened() as (classifier,):
        data = subjects.data
        excerpt = len(data.y_train), data.y_test, data.x_test[:2], subjects.data_options
        key = digest(classifier.fingerprint, excerpt, seconds, given, run_options, options)
        plan = None if out is None else _recorded(out, key)
        if plan is None:
            fitter = Fitter(models, subjects, classifier, run_options, options, given)
            sizes, needed = fitter.fit(seconds, stage)
            plan = TimePlan(**sizes._asdict(), time=seconds, expected=round(stage.elapsed + needed), key=key)
            said = f"The plan is {sizes.as_options()}. Expect {duration(plan.expected)} in all."
            if plan.expected < EARLY_SHARE * seconds:
                said += " With these data and options, there is nothing to spend more time on."
        else:
            said = f"Following the plan that is recorded in {out}: {plan.sizes.as_options()}."
    if out is not None:
        write_atomically(_work_file(out, key), json.dumps({"plan": plan.summary()}))
    console.print(said, soft_wrap=True)
    return plan


def _work_file(out: PathLike, key: str) -> Path:
    return Path(out, WORK, f"{key}.plan")


def _recorded(out: PathLike, key: str) -> TimePlan | None:
    """Look for the plan of an unfinished run, and then of a finished one. A damaged one counts as missing."""
    for file in (_work_file(out, key), Path(out, SUMMARY)):
        with suppress(OSError, ValueError, LookupError, TypeError):
            entries = json.loads(file.read_text("utf-8"))["plan"]
            if entries["key"] == key:
                return TimePlan(**entries)
    return None
