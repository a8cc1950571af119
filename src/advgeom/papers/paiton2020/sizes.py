"""The parts of the reproduction of Paiton et al. (2020), and the scales at which they run."""

from dataclasses import dataclass, field

from advgeom.papers.workspace import TrainingOptions

# The data sets of each part. The first three parts are the paper's own experiments.
DATA = {
    "neurons": ("vanhateren",),
    "mnist": ("mnist",),
    "cifar10": ("gray-cifar10",),
    "curves": ("gray-cifar10",),
    "minimal": ("mnist",),
    "adversarial": ("mnist",),
    "labels": ("mnist",),
    "corruptions": ("mnist",),
    "meaningful": ("mnist",),
    "curvature": ("mnist",),
    "convolutional": ("cifar10",),
}
# The paper's usual width of the first layer.
WIDTH = 768


@dataclass(frozen=True, kw_only=True)
class Size:
    """The scale of a reproduction.

    Attributes
    ----------
    shrink
        Every layer has this many times fewer neurons than the paper's.
    batches
        The batches that a dictionary of over 1,024 neurons learns from. None takes the default.
    tuned
        How many neurons are studied in the LCA and in each autoencoder.
    curved
        How many neurons are studied at each overcompleteness.
    planes
        How many planes of each kind each of those neurons gets.
    images
        For each data set, the images that the paper's attack gets.
    control_epochs
        The epochs of the control networks, for each data set on which they depart from the default.
    lengths
        For each depth, the epochs of the gray CIFAR-10 controls that make up its learning curve.
    compared
        The inputs of each comparison under minimal attacks.
    predicted
        For each data set, the inputs that are attacked in the tests of the paper's open predictions.
    checked
        How many of those also go through the tests for gradient masking. With 0 there are none.
    corrupted
        The inputs that are classified under each corruption.
    queries
        The queries per input of the attack that sees only labels.
    coded
        The training images from which the eight neuron models and their classifiers learn.
    common_accuracy
        The held-out accuracy at which the training of those classifiers stops.
    seeds
        For each part, how many training seeds it gets by default.
    effort
        The effort of the minimal attacks.
    steps
        The most steps that the paper's attack takes.
    training
        Options of `train`. Those under "learning" are for every dictionary, and those under "fitting" for
        every other network. A key such as "mnist/lca2" or "robust/lca2" is for that network alone,
        and "small/ae" and "small/dictionary" are for the eight neuron models.
    """

    shrink: int = 1
    batches: int | None
    tuned: int = WIDTH
    curved: int
    planes: int = 1
    images: dict[str, int]
    control_epochs: dict[str, int]
    lengths: dict[int, tuple[int, ...]]
    compared: int
    predicted: dict[str, int]
    checked: int
    corrupted: int
    queries: int
    coded: int
    common_accuracy: float = 0.95
    seeds: dict[str, int]
    effort: float = 1
    steps: int = 500
    training: dict[str, TrainingOptions] = field(default_factory=dict)


def _training(scale: int, views: int) -> dict[str, TrainingOptions]:
    """Return the options of the networks that depart from their defaults, for runs `scale` times as long.

    Step sizes and weight decay were chosen on the last tenth of the training set, and lengths by their cost.
    A two-layer LCA classifier of gray CIFAR-10 learns from `views` crops of each image, and a deeper one from
    twice as many.
    """
    control: TrainingOptions = {"batch_size": 500}
    return {
        "gray-cifar10/mlp2": control,
        "gray-cifar10/mlp3": control,
        "gray-cifar10/lca2": {"step_size": 3e-3, "views": views, "epochs": 4},
        "gray-cifar10/lca3": {
            "step_size": 3e-3,
            "views": 2 * views,
            "epochs": 6,
            "batch_size": 500,
            "weight_decay": 0.3,
        },
        "robust/mlp2": {"epochs": 6 * scale},
        "robust/lca2": {"epochs": 2 * scale},
        "small/ae": {"epochs": 12 * scale},
        "small/dictionary": {"batches": 200 * scale},
        "cifar10/conv": {"epochs": 2 * scale**2},
        "robust/conv": {"epochs": 2 * scale**2, "steps": scale},
    }


SIZES = {
    "smoke": Size(
        shrink=16,
        batches=20,
        tuned=6,
        curved=6,
        images={"mnist": 10, "gray-cifar10": 10},
        control_epochs={"gray-cifar10": 2},
        lengths={2: (1, 2)},
        compared=12,
        predicted={"mnist": 4, "cifar10": 4},
        checked=0,
        corrupted=20,
        queries=60,
        coded=400,
        common_accuracy=0.5,
        seeds=dict.fromkeys(DATA, 1),
        effort=0.1,
        steps=60,
        training={
            "learning": {"batches": 20, "lca_steps": 20},
            "fitting": {"epochs": 2, "batch_size": 64},
            "cifar10/conv": {"epochs": 1},
            "robust/conv": {"epochs": 1, "steps": 1},
        },
    ),
    "standard": Size(
        batches=400,
        curved=300,
        images={"mnist": 1000, "gray-cifar10": 200},
        control_epochs={"gray-cifar10": 300},
        lengths={2: (10, 30, 100, 300, 1500), 3: (10, 30, 100, 300)},
        compared=100,
        predicted={"mnist": 60, "cifar10": 300},
        checked=8,
        corrupted=1000,
        queries=2000,
        coded=20_000,
        seeds=dict.fromkeys(DATA, 3) | {"neurons": 1, "mnist": 1, "cifar10": 1, "curves": 1},
        training=_training(1, views=4),
    ),
    "paper": Size(
        batches=None,
        curved=100,
        planes=300,
        images={"mnist": 5000, "gray-cifar10": 5000},
        control_epochs={"gray-cifar10": 7700},  # as in the authors' code
        lengths=dict.fromkeys((2, 3), (10, 30, 100, 300, 1500, 7700)),
        compared=1000,
        predicted={"mnist": 1000, "cifar10": 1000},
        checked=32,
        corrupted=10_000,
        queries=10_000,
        coded=50_000,
        seeds=dict.fromkeys(DATA, 3),
        training=_training(4, views=8),
    ),
}
