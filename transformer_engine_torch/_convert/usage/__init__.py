"""Which layers a model's code calls, and whose weights it takes without calling them. None of it is run."""
