"""Other libraries' layers. They are optional: a row whose peer is missing is left out, with a note."""

import copy
import sys
from collections.abc import Callable
from importlib import util

from torch import nn


def available(package: str) -> bool:
    found = util.find_spec(package) is not None
    if not found:
        print(f"{package} is not installed; the rows that need it are left out", file=sys.stderr)
    return found


def to_torchao(
    model: nn.Module, recipe: str, accepts: Callable[[nn.Module, str], bool] | None = None
) -> nn.Module:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = Float8LinearConfig.from_recipe_name(recipe)
    return convert_to_float8_training(model, config=config, module_filter_fn=accepts)


def torchao_copy(model: nn.Module, recipe: str) -> nn.Module:
    return to_torchao(copy.deepcopy(model), recipe)
