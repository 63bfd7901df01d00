"""Recipes by name, each with the formats of its three GEMMs as the reference takes them."""

import reference
from common import RECIPES, STATELESS
from reference import E4M3, E5M2, MX, PER_ROW, PER_TENSOR, TILE_128, VECTOR_128

import transformer_engine_torch as te

ODD_BLOCK = (E4M3, (3, 20), "fp32")
POW2, POW2_GRADIENT = (E4M3, (None, None), "pow2"), (E5M2, (None, None), "pow2")
PAIRS = {
    **{name: reference.PAIRS[name] for name in STATELESS},
    "tensor pow2": ((POW2, POW2), (POW2_GRADIENT, POW2), (POW2_GRADIENT, POW2)),
    "exact": (None, None, None),
    "exact forward": (None, (PER_ROW, PER_TENSOR), (PER_TENSOR, PER_TENSOR)),
    "exact weights": ((PER_TENSOR, TILE_128), ((E5M2, (1, 128), "pow2"), PER_ROW), None),
    "mixed": ((VECTOR_128, MX), None, (TILE_128, PER_TENSOR)),
    "untuned": ((ODD_BLOCK, ODD_BLOCK),) * 3,
}


def recipe_of(name):
    pairs = [pair and tuple(te.Format(*each) for each in pair) for pair in PAIRS[name]]
    return RECIPES.get(name) or te.FormatRecipe(*pairs)
