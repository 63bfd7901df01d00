"""Other libraries' layers. They are optional: a row whose peer is missing is left out, with a note."""

import copy
import sys
from importlib import util

from torch import nn


def available(package: str) -> bool:
    found = util.find_spec(package) is not None
    if not found:
        print(f"{package} is not installed; the rows that need it are left out", file=sys.stderr)
    return found


def torchao_copy(model: nn.Module, recipe: str) -> nn.Module:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    return convert_to_float8_training(
        copy.deepcopy(model), config=Float8LinearConfig.from_recipe_name(recipe)
    )
