"""Showing that someone else's code computes an activation, a norm or a rotary embedding.

Names show nothing. The code must be one line of pure tensor steps (purity.py), so that it does the same for
every input, and it must then agree with our formula on probes.
"""
