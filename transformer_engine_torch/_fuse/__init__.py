"""Capturing a block's `forward` as a graph, matching patterns in it, and emitting plans."""
