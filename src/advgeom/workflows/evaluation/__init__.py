"""The evaluation of a classifier, which `audit` and `compare` share.

`setup` loads the models and the data and draws the inputs. An `Evaluator` then takes one classifier through
the stages: accuracy, calibration, attacks, the check, and the attacks that need no gradient.
"""
