"""The layers' constructors."""

import pytest

import transformer_engine_torch as te


@pytest.mark.parametrize("recipe", [te.Float8BlockScaling(), te.Float8BlockScaling])
@pytest.mark.parametrize(("cls", "sizes"), [(te.Linear, (8, 8)), (te.GroupedLinear, (2, 8, 8))])
@pytest.mark.parametrize(("name", "ahead"), [("bias", ()), ("device", (True,)), ("dtype", (True, "cpu"))])
def test_a_recipe_in_another_arguments_place_is_refused(recipe, cls, sizes, name, ahead):
    with pytest.raises(TypeError, match=f"{name} is .*Float8BlockScaling.* recipe="):
        cls(*sizes, *ahead, recipe)
