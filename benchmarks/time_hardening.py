"""What `harden` reaches, and how soon."""

import copy
from functools import partial

import published
import subjects
import torch
from harness import Row, case, timed
from torch import nn

import advgeom as ag
from advgeom.attacks import Standard

RACE_BUDGET = 0.3
RACE_INPUTS = 500
# ART's steps, step size, epochs and peak learning rate.
QUICKEST_ART = 3, 0.15, 2, 0.01
USUAL_ART = 7, 0.075, 2, 0.01
MOST_EPOCHS = 5


def judged(model, data, budget, inputs):
    """Return how many of the first test inputs survive `Standard`, and a sentence with both accuracies."""
    clean = (ag.Classifier(model).predict(data.x_test) == data.y_test).double().mean()
    attacked = ag.attack(model, data.x_test[:inputs], data.y_test[:inputs], Standard(budget))
    robust = int((~attacked.success).sum())
    return robust, f"{robust} of {inputs} robust, {clean:.2%} clean"


def fresh_trades():
    """Return the architecture of Zhang et al. (2019) with new random weights."""
    network = published.network("trades")
    torch.manual_seed(0)
    for layer in network:
        if hasattr(layer, "weight"):
            layer.reset_parameters()
    return network


TARGETS = {  # the model, the data, the Linf budget, the test inputs to attack, and the options
    "trades": (fresh_trades, "mnist", 0.3, 1000, {}),
    "resnet": (
        lambda: subjects.model("resnet"),
        "cifar10",
        2 / 255,
        300,
        {"steps": 1, "epochs": 1, "held_out": 200},
    ),
}


@case("harden", long=TARGETS)
def hardened(_, build, source, budget, inputs, options):
    model, data = build(), subjects.load_data(source)
    seconds, better = timed(lambda: ag.harden(model, data, budget=budget, **options))
    yield Row(
        f"Linf {budget:.3g}, {options or 'defaults'}", seconds, note=judged(better, data, budget, inputs)[1]
    )


def with_art(model, data, steps, step_size, epochs, rate):
    """Train a copy with ART's Madry trainer, which gets channels-last weights and Adam on one cycle."""
    from art.defences.trainer import AdversarialTrainerMadryPGD
    from art.estimators.classification import PyTorchClassifier

    network = copy.deepcopy(model).requires_grad_().to(memory_format=torch.channels_last)
    optimiser = torch.optim.Adam(network.parameters(), rate, betas=(0.9, 0.99))
    updates = epochs * len(data.x_train.split(64))
    cycle = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, rate, updates + 1, pct_start=0.2, anneal_strategy="linear", cycle_momentum=False
    )
    optimiser.register_step_post_hook(lambda *_: cycle.step())
    wrapped = PyTorchClassifier(network, nn.CrossEntropyLoss(), data.shape, 10, optimiser, clip_values=(0, 1))
    trainer = AdversarialTrainerMadryPGD(wrapped, epochs, 64, RACE_BUDGET, step_size, steps)
    trainer.attack.set_params(batch_size=64, verbose=False)
    trainer.fit(data.x_train.numpy(), nn.functional.one_hot(data.y_train).float().numpy())
    return network.eval()


@case("harden-race", {"mnist": QUICKEST_ART}, {"mnist:7": USUAL_ART})
def race(_, *setting):
    """Find the fewest epochs with which `harden` is at least as robust as ART's trainer."""
    model, data = subjects.model("mnist"), subjects.data("mnist")
    spent, theirs = timed(partial(with_art, model, data, *setting))
    goal, their_note = judged(theirs, data, RACE_BUDGET, RACE_INPUTS)
    for epochs in range(1, MOST_EPOCHS + 1):
        seconds, better = timed(partial(ag.harden, model, data, budget=RACE_BUDGET, epochs=epochs))
        robust, note = judged(better, data, RACE_BUDGET, RACE_INPUTS)
        if robust >= goal:
            break
    against = f"ART, {setting[0]} steps, {setting[2]} epochs"
    yield Row(
        f"Linf {RACE_BUDGET}", seconds, against, spent, f"{note} after epoch {epochs}; ART {their_note}"
    )
