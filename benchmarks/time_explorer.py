"""The audit's page in Chromium: its size, and its slowest response from an event to the next frame."""

import json
import shutil
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import pandas as pd
import subjects
import torch
from harness import Row, case
from torch import nn

import advgeom as ag

QUICK = {"effort": 0.05, "rubbish": 0, "certify": 0}  # Effort hardly changes the page's size.
TRIES = 5  # of each action
ACTIONS = {  # the control that each uses
    "slide": "#budget-form [name=stop]",
    "change the slider's norm": "#budget-form [name=norm]",
    "sort by name": "#input-table [data-key=name] button",
    "turn the page": "#input-table [data-turn='1']",
    "choose an input": "#input-table tbody tr",
    "filter by attack": "#filters [name=attack]",
    "search": "#filters [name=search]",
    "click a confusion cell": "#classes td a, #classes li a",
    "clear the filters": "#clear",
}
RESPONSE = """async ([selector, attempt]) => {
  const controls = document.querySelectorAll(selector), control = controls[attempt % controls.length];
  const painted = () => new Promise(done => requestAnimationFrame(() => setTimeout(done)));
  control.scrollIntoView();
  await painted();
  const start = performance.now();
  if (control.matches("input, select")) {
    control.value = control.options?.[(attempt + 1) % control.length].value ?? attempt + 1;
    control.dispatchEvent(new Event("input", {bubbles: true}));
  } else control.click();
  await painted();
  return (performance.now() - start) / 1000;
}"""


def mnist(samples):
    return ag.audit(subjects.file("mnist-fc"), "mnist", samples=samples, references=5000, k=20, **QUICK)


def nearest_centre(x, y):
    """A linear model that gives each input the class with the nearest mean."""
    centres = torch.stack([x[y == label].mean(0).flatten() for label in y.unique()])
    head = nn.Linear(centres.shape[1], len(centres))
    head.weight.data, head.bias.data = 2 * centres, -centres.square().sum(1)
    return nn.Sequential(nn.Flatten(), head)


def photos(samples):
    """CIFAR-10 images as 1,000 classes, at the 96 pixels to which the page shrinks any larger ones.

    To save time the audit runs on thumbnails. Noise, which compresses worst, then replaces its perturbations.
    """
    x = nn.functional.interpolate(subjects.load_data("cifar10").x_test[:samples], size=96, mode="bilinear")
    small, y = nn.functional.adaptive_avg_pool2d(x, 4), torch.arange(samples)
    audit = ag.audit(nearest_centre(small, y), (small, y, small, y), attacks="l2,linf", references=0, **QUICK)
    x = x[audit.indices]
    inputs = x[audit.attacked]
    attacks = {
        name: replace(adv, inputs=inputs, examples=(inputs + torch.randn_like(inputs) / 255).clamp(0, 1))
        for name, adv in audit.attacks.items()
    }
    return replace(audit, attacks=attacks, unattacked=x[~audit.attacked])


def wide_table(samples):
    y = torch.arange(2 * samples) % 2
    x = torch.randn(len(y), 1000) + 0.2 * y[:, None]
    frame = pd.DataFrame(x.numpy()).add_prefix("a rather long name of the column ")
    data = frame[samples:], y[samples:], frame[:samples], y[:samples]
    return ag.audit(nearest_centre(x, y), data, samples=samples, attacks="l2,linf", references=0, **QUICK)


def responses(file):
    """The time until the page has loaded, and the slowest try of each action."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        start = time.perf_counter()
        page.goto(file.as_uri())
        loading = time.perf_counter() - start
        slowest = {
            name: max(page.evaluate(RESPONSE, [control, attempt]) for attempt in range(TRIES))
            for name, control in ACTIONS.items()
        }
        return loading, slowest, json.loads(page.text_content("#explorer-data"))


@case(
    "page",
    {"mnist": (mnist, 1000)},
    {"mnist-2000": (mnist, 2000), "photos": (photos, 1000), "wide-table": (wide_table, 1000)},
)
def page(name, make_audit, samples):
    audit = make_audit(samples)
    start = time.perf_counter()
    html = audit.page().encode()
    writing = time.perf_counter() - start
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "report.html")).write_bytes(html)
        loading, slowest, data = responses(file)
    action = max(slowest, key=slowest.get)
    note = (
        f"{len(html) / 1e6:.2f} MB, with the details of {len(data['details']):,} inputs; written in "
        f"{writing:.1f} s and loaded in {loading:.1f} s; slowest: {action}"
    )
    yield Row(f"{len(audit):,} inputs", slowest[action], note=note)
