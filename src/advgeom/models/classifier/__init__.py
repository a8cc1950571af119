"""The judge: a user's classifier, exactly as it answers.

Every class that counts toward accuracy or an attack's success comes from here; `attacks/judging.py` holds it
against the goal. What helps an attack to search, such as an optimised copy or a substituted backward pass,
stands apart in `attacks/search.py`.
"""

from advgeom.models.classifier.class_labels import class_indices, with_class_names
from advgeom.models.classifier.given import Classifier, as_classifier, unwrapped
from advgeom.models.classifier.opened import Access, OpenClassifier, open_classifier

__all__ = [
    "Access",
    "Classifier",
    "OpenClassifier",
    "as_classifier",
    "class_indices",
    "open_classifier",
    "unwrapped",
    "with_class_names",
]
