"""`neurons`: its run, its result and its page."""
