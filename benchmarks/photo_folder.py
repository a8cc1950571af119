"""A small ImageNet subset for timing audits: crops of four photographs, in folders named by WordNet id.

    python benchmarks/photo_folder.py photos

The photographs come with scikit-image and scikit-learn. Crops of one photograph are alike, so the folder
is good for measuring time and memory, and says little about a model.
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image
from skimage import data
from sklearn.datasets import load_sample_image

PHOTOGRAPHS = {
    "n02124075": data.chelsea(),  # Egyptian cat
    "n03773504": data.rocket(),  # missile
    "n07920052": data.coffee(),  # espresso
    "n11939491": load_sample_image("flower.jpg"),  # daisy
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--train", type=int, default=8, help="images per class")
parser.add_argument("--test", type=int, default=1, help="images per class")
options, random = parser.parse_args(), np.random.default_rng(0)

for split, count in (("val", options.test), ("train", options.train)):
    for name, pixels in PHOTOGRAPHS.items():
        (folder := options.folder / split / name).mkdir(parents=True, exist_ok=True)
        for i in range(count):
            height, width = (random.uniform(0.7, 1, 2) * pixels.shape[:2]).astype(int)
            top, left = random.integers(1 + np.subtract(pixels.shape[:2], (height, width)))
            Image.fromarray(pixels[top : top + height, left : left + width]).save(folder / f"{i}.JPEG")
