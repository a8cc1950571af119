"""A small ImageNet subset for timing audits: crops of four photographs, in folders named by WordNet id.

The photographs come with scikit-image and scikit-learn. Crops of one photograph are alike, so the folder
is good for measuring time and memory, and says little about a model.
"""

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

IMAGES_PER_CLASS = {"val": 3, "train": 64}


def write(root):
    random = np.random.default_rng(0)
    for split, count in IMAGES_PER_CLASS.items():
        for name, pixels in PHOTOGRAPHS.items():
            (folder := root / split / name).mkdir(parents=True, exist_ok=True)
            for i in range(count):
                height, width = (random.uniform(0.7, 1, 2) * pixels.shape[:2]).astype(int)
                top, left = random.integers(1 + np.subtract(pixels.shape[:2], (height, width)))
                Image.fromarray(pixels[top : top + height, left : left + width]).save(folder / f"{i}.JPEG")
