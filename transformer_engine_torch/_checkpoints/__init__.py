"""Fine-grained FP8 checkpoints, which docs/checkpoints.md describes.

transformers is optional, so the rest of the package imports only `public` from here.
"""
