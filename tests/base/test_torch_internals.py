"""Each private API of torch that the package relies on. A failure here names what a new torch has changed."""

import ast
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module
from torch.utils._python_dispatch import TorchDispatchMode

import transformer_engine_torch as te
from transformer_engine_torch._base import torch_internals as internals

PACKAGE = Path(te.__file__).parent
HOOKS = ["forward", "forward_pre", "full_backward", "full_backward_pre"]


class Doubling(torch.autograd.Function):
    taken = None

    @staticmethod
    def forward(ctx, x):
        if ctx is not None:
            ctx.save_for_backward(x)
        return x.detach() * 2

    @staticmethod
    def backward(ctx, dy):
        Doubling.taken = internals.take_saved(ctx)
        return dy * 2


def test_a_missing_api_is_named():
    with pytest.raises(ImportError, match=r"uses torch\._C\._autograd\.gone, which torch 2\.\S+ lacks"):
        internals._find("torch._C", "_autograd.gone")


def test_fake_tensors_are_recognised():
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(1)
    assert type(fake) is internals.FakeTensor
    assert (internals.is_fake(fake), internals.is_fake(torch.ones(1))) == (True, False)


def test_dispatch_modes_are_counted():
    with TorchDispatchMode():
        assert internals.is_traced()
    assert not internals.is_traced()


def test_an_operator_runs_without_torch_function():
    class Marked(torch.Tensor):
        pass

    x, add = torch.ones(1).as_subclass(Marked), torch.ops.aten.add.Tensor
    assert [type(each(x, x)) for each in (add, internals.without_torch_function(add))] == [
        Marked,
        torch.Tensor,
    ]
    assert internals.without_torch_function(add)(x, x) == 2


def test_hooks_on_saved_tensors_are_noticed():
    with torch.autograd.graph.save_on_cpu():
        assert not internals.saves_privately()
    assert internals.saves_privately()


def test_a_function_applies_without_its_wrapper():
    x = torch.ones(1, requires_grad=True)
    assert torch.autograd.grad(internals.apply_eagerly(Doubling, True, x), x) == (2,)
    assert internals.apply_eagerly(Doubling, False, x).grad_fn is None


def test_transforms_are_noticed():
    x = torch.ones(1)
    with pytest.raises(RuntimeError, match="functorch"):
        torch.vmap(lambda _: internals.apply_eagerly(Doubling, False, x))(x)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        internals.apply_eagerly(Doubling, False, forward_ad.make_dual(x, x))


def test_batches_of_both_kinds_are_noticed():
    x = torch.ones(1, requires_grad=True)
    internals.refuse_batches([x])
    with pytest.raises(NotImplementedError, match="vmap"):
        torch.vmap(lambda each: internals.refuse_batches([[each]]))(x)
    y = x * 2
    y.register_hook(lambda gradient: internals.refuse_batches([gradient]))
    with pytest.raises(NotImplementedError, match="vmap"):
        torch.autograd.grad(y, x, torch.ones(3, 1), is_grads_batched=True)


def test_tangents_are_not_sought_below_autograd():
    class Seeking(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            internals.refuse_tangents(args)
            return op(*args, **(kwargs or {}))

    x = torch.ones(1)
    with forward_ad.dual_level(), Seeking():
        assert internals.dual_level() == 0
        assert x + x == 2
    assert internals.dual_level() == -1


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace")
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_a_jit_trace_is_noticed():
    seen = [internals.jit_trace()]
    torch.jit.trace(lambda x: seen.append(internals.jit_trace()) or x * 2, torch.ones(1), check_trace=False)
    assert [each is None for each in seen] == [True, False]


@pytest.mark.parametrize(
    ("option", "hides"), [("create_graph", False), ("create_graph", True), ("retain_graph", False)]
)
def test_backward_knows_whether_it_creates_a_graph(option, hides):
    class Asking(torch.autograd.Function):
        @staticmethod
        def forward(ctx):
            return internals.creates_graph()

    seen, x = [], torch.ones(1, requires_grad=True)
    x.register_hook(lambda _: seen.append(Asking.apply() if hides else internals.creates_graph()))
    torch.autograd.grad(x * 2, x, **{option: True})
    assert seen == [option == "create_graph"]
    assert not internals.creates_graph()


@pytest.mark.parametrize("retains", [False, True])
def test_backward_knows_whether_it_is_the_last(retains):
    x = torch.ones(1, requires_grad=True)
    torch.autograd.grad(Doubling.apply(x), x, retain_graph=retains)
    assert Doubling.taken == ([x], not retains)


def test_a_dtensor_holds_its_shard():
    from torch.distributed.tensor import DTensor

    assert internals.local_shard(DTensor) is DTensor._local_tensor  # The slot.
    assert internals.local_shards([DTensor, Doubling]) == [DTensor._local_tensor, Doubling]
    assert internals.specs_of([DTensor, Doubling]) == [DTensor._spec, None]


def test_hooks_on_gradients_are_seen():
    x = torch.ones(1, requires_grad=True)
    y = Doubling.apply(x)
    for node in y.grad_fn, y.grad_fn.next_functions[0][0]:
        for register in node.register_prehook, node.register_hook:
            assert not internals.has_node_hooks(node)
            with register(print):
                assert internals.has_node_hooks(node)
    with x.register_hook(print):
        assert internals.has_tensor_hooks(x)
    assert not internals.has_tensor_hooks(x)


@pytest.mark.parametrize("kind", HOOKS)
def test_every_kind_of_hook_is_seen(kind):
    module = nn.Identity()
    for register in (
        getattr(module, f"register_{kind}_hook"),
        getattr(torch_module, f"register_module_{kind}_hook"),
    ):
        assert not internals.is_hooked(module)
        with register(lambda *arguments: None):
            assert internals.is_hooked(module)


def test_the_innermost_saving_hooks_are_found():
    with torch.autograd.graph.saved_tensors_hooks(abs, id), torch.autograd.graph.saved_tensors_hooks(len, id):
        assert internals.saving_hooks() == (len, id)
    assert internals.saving_hooks() is None


def test_plain_python_inside_a_compiled_call_is_known():
    look = torch.compiler.disable(lambda: internals.is_dynamo_watching(), recursive=False)
    assert (look(), torch.compile(lambda: look(), backend="eager")()) == (False, True)


def test_a_forward_that_was_put_back_is_no_hook():
    module = nn.Identity()
    module.forward, original = print, module.forward
    assert internals.is_hooked(module)
    module.forward = original
    assert not internals.is_hooked(module)


def test_compiling_one_module_counts_as_a_hook():
    module = nn.Identity()
    module.compile(backend="eager")
    assert internals.is_hooked(module)


def test_forward_hooks_are_listed_and_can_be_overlooked():
    module = nn.Identity()
    module.register_forward_hook(print)
    assert internals.forward_hooks(module) == [print]
    assert not internals.is_hooked(module, by_forward_hooks=False)


def test_a_constant_function_is_marked_as_torch_marks_it():
    marks = [
        vars(mark(lambda: 0))
        for mark in (internals.constant_when_compiled, torch.compiler.assume_constant_result)
    ]
    assert marks[0] == marks[1]


def test_a_grad_scaler_hands_over_its_scale():
    class Recording(internals.UnscalingOptimizer):
        def step(self):
            return self._scaling()

    weight, scaler = nn.Parameter(torch.ones(())), torch.amp.GradScaler("cpu", init_scale=8)
    optimizer = Recording([weight], {})
    scaler.scale(weight).backward()
    assert (scaler.step(optimizer), weight.grad, optimizer.step()) == ((8, 0), 8, (None, None))


def test_a_load_is_noticed():
    class Counting(internals.NotifiedOfLoads):
        loads = 0

        def _te_after_load(self):
            self.loads += 1

    model = nn.Sequential(Counting())
    model.load_state_dict({})
    assert model[0].loads == 1


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


def private_uses(tree, own_names):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr) and node.attr not in own_names:
            yield node.attr
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            paths = [f"{getattr(node, 'module', '') or ''}.{alias.name}".strip(".") for alias in node.names]
            yield from (each for each in paths if each.startswith("torch.") and "._" in each)


def defined_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, (ast.Name, ast.Attribute)) and isinstance(node.ctx, ast.Store):
            yield node.id if isinstance(node, ast.Name) else node.attr


def test_no_other_module_uses_a_private_api():
    trees = {
        path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")
    }
    own_names = {name for tree in trees.values() for name in defined_names(tree)}
    own_names |= {"_te", "_te_native"}  # The operators' namespaces.
    own_names |= {"_dynamo"}  # For `graph_break`, which torch documents under that name.
    own_names |= {
        "_replace",
        "_make",
        "_fields",
        "_asdict",
        "_attn_implementation",
        "_apply_gate",
        "_apply_post_expert_norm",
        "_keep_in_fp32_modules",
        "_keys_to_ignore_on_save",
        "_hf_hook",
        "_old_forward",
    }  # Of NamedTuple, transformers and accelerate.
    uses = {path: set(private_uses(tree, own_names)) for path, tree in trees.items()}
    assert uses.pop("_base/torch_internals.py")
    assert all(uses.pop(f"_fuse/dynamo{part}.py") for part in ("", "_guards", "_settings", "_trace"))
    assert {path: names for path, names in uses.items() if names} == {}


def test_written_arguments_are_found():
    x, y, aten = torch.ones(1), torch.ones(1), torch.ops.aten
    for op, args, kwargs, written in [
        (aten.add.Tensor, (x, y), {}, []),
        (aten.t.default, (x,), {}, []),
        (aten.add_.Tensor, (x, y), {}, [x]),
        (aten.add.out, (x, x), {"out": y}, [y]),
        (aten._foreach_mul_.Scalar, ([x, y], 2), {}, [x, y]),
    ]:
        assert list(map(id, internals.written_arguments(op, args, kwargs))) == list(map(id, written))


def test_a_wrapper_has_a_shape_and_gets_its_operators():
    class Naming(torch.Tensor):
        __torch_function__ = internals.NO_TORCH_FUNCTION

        @classmethod
        def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
            return internals.tree_map_only(cls, lambda each: torch.zeros(()), args)[0]

    wrapper = internals.new_wrapper(Naming, torch.ones(2, 3).T, torch.float16, "it has no memory")
    assert (wrapper.shape, wrapper.stride(), wrapper.dtype) == ((3, 2), (1, 3), torch.float16)
    assert type(wrapper.sum()) is torch.Tensor
    with pytest.raises(RuntimeError, match="it has no memory"):
        wrapper.data_ptr()


def test_backward_knows_whose_grad_it_writes():
    x, w, seen = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True), []
    node = torch.autograd.graph.get_gradient_edge(w).node
    for run, inputs in [
        (each, [leaf]) for each in (torch.autograd.backward, torch.autograd.grad) for leaf in (w, x)
    ]:
        y = x * w
        y.register_hook(
            lambda gradient: seen.append(internals.backward_pass() >= 0 and internals.will_accumulate(node))
        )
        run(y, inputs=inputs)
    assert seen == [True, False, False, False]
    assert internals.backward_pass() == -1


def test_backward_knows_what_kind_of_pass_it_is():
    w, seen = torch.ones(1, requires_grad=True), []
    node = torch.autograd.graph.get_gradient_edge(w).node
    for run, inputs in (
        (torch.autograd.backward, None),
        (torch.autograd.backward, w),
        (torch.autograd.grad, w),
    ):
        y = 2 * w
        y.register_hook(
            lambda dy: seen.append((internals.accumulates_everywhere(), internals.is_captured(node)))
        )
        run(y, inputs=inputs)
    assert seen == [(True, False), (False, False), (False, True)]


def test_a_sparse_tensor_without_entries_is_recognised():
    tensors = torch.zeros(2, layout=torch.sparse_coo), torch.ones(2).to_sparse(), torch.zeros(2)
    assert list(map(internals.is_empty_sparse, tensors)) == [True, False, False]


def test_a_change_in_place_raises_the_version():
    x = torch.zeros(2)
    before = internals.version_of(x)
    x[None][0, 1:] += 1
    assert internals.version_of(x) > before


def test_function_overrides_can_be_seen_and_passed_by():
    class Refusing(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *args, **kwargs):
            raise AssertionError

    tensor = torch.ones(3).as_subclass(Refusing)
    with internals.NoSubclassFunctions():
        assert tensor.shape == (3,)
    with torch.overrides.BaseTorchFunctionMode() as mode:
        assert internals.innermost_function_mode() is mode


@pytest.mark.heavy
def test_the_compiler_is_told_from_the_code_that_it_traces():
    seen = [internals.is_compiler_looking()]

    def backend(graph, inputs):
        seen.append(internals.is_compiler_looking())
        return graph

    traced = torch.compile(
        lambda x: x + int(internals.is_compiler_looking()), backend=backend, fullgraph=True
    )
    assert (traced(torch.zeros(())).item(), seen) == (0, [False, True])
