"""`harden`: fine-tuning a model against a threat model, and comparing it with the original."""
