"""What FP8 costs each layer of a model in one step."""
