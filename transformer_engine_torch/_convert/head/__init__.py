"""Fusing a model's output head with its loss: reading its `forward`, and the logits that are put off."""
