"""Running a user's model: borrowing it, reading its output, and finding its layers.

`classifier` is the model as the judge: its classes are the ones that count. `attacks/judging.py` holds
them against an attack's goal. Finding a model by its name is the job of `loading`.
"""
