"""How long work is run: in chunks, resumably, across workers, and into an output folder.

Code that computes for long describes its work as a `runner.Job`, and a `Runner` maps it over the chunks.

A workflow with `out` runs inside `folder.running`, and so inside `resuming.resumable`. If it is killed:

1. Every finished chunk is already a whole file in `OUT/.work` (`chunks`), so only those in progress are lost.
2. The system releases the folder's lock (`lock`). The next run deletes any half-written file.
3. That run starts from the top. A chunk's name is a hash of the code, the model, the data and the settings
   (`hashing`), so it finds its own chunks. It takes them if the model still gives the saved outputs.
4. A kill while the results are being written leaves a marker, so the folder does not count as finished
   (`folder.finished`). Only after the last file is the work deleted, or moved to the optional `cache`.

Without `out` or `resumable`, nothing is saved. Training has its own checkpoints, in `training/loop.py`.
"""
