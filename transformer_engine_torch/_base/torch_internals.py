"""Every private API of torch that the package uses. tests/base/test_torch_internals.py checks each."""

import functools
import importlib
import itertools
import operator
import sys
import traceback
from collections.abc import Callable, Iterable
from types import FrameType, MethodType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.autograd.function import BackwardCFunction
from torch.nn.modules import module as torch_module

from .transforms import FORWARD_MODE, FUNC, JIT_TRACE, tensors_among, unsupported

Function = TypeVar("Function", bound=Callable[..., Any])


def _find(module: str, path: str) -> Any:
    try:
        return functools.reduce(getattr, path.split("."), importlib.import_module(module))
    except (AttributeError, ImportError):
        raise ImportError(
            f"transformer_engine_torch uses {module}.{path}, which torch {torch.__version__} lacks"
        ) from None


FakeTensor = _find("torch._subclasses", "FakeTensor")
is_fake = _find("torch._subclasses.fake_tensor", "is_fake")
# Under it, more operators take fake tensors with symbolic arguments.
python_dispatcher = _find("torch._dispatch.python", "enable_python_dispatcher")
count_dispatch_modes = _find("torch._C", "_len_torch_dispatch_stack")
is_func_transforming = _find("torch._C", "_are_functorch_transforms_active")
# None unless torch.jit.trace is recording. Newer versions of torch are dropping that.
jit_trace: Callable[[], object] = getattr(torch._C, "_get_tracing_state", lambda: None)
dual_level = functools.partial(getattr, forward_ad, "_current_level")  # -1 outside forward-mode AD.
_is_excluded = _find("torch._C", "_dispatch_tls_is_dispatch_key_excluded")
_AUTOGRAD = _find("torch._C", "DispatchKey.AutogradFunctionality")
_is_batched = _find("torch._C", "_functorch.is_batchedtensor")
_is_legacy_batched = _find("torch._C", "_functorch.is_legacy_batchedtensor")
_is_func_wrapper = _find("torch._C", "_functorch.is_functorch_wrapped_tensor")
_is_forward_ad_enabled = _find("torch._C", "_is_fwd_grad_enabled")
backward_pass = _find("torch._C", "_current_graph_task_id")  # -1 outside one.
_running_node = _find("torch._C", "_current_autograd_node")  # None outside a backward pass.
retains_graph = _find("torch._C", "_autograd._get_current_graph_task_keep_graph")
_saving_hooks = _find("torch._C", "_autograd._top_saved_tensors_default_hooks")
_call_boxed = _find("torch._C", "_dispatch_call_boxed")
tree_map_only = _find("torch.utils._pytree", "tree_map_only")
_set_memory_error = _find("torch._C", "_set_storage_data_ptr_access_error_msg")
_will_execute = _find("torch._C", "_will_engine_execute_node")
# Whether the running backward pass is a plain one: not `autograd.grad`, and without `inputs`.
accumulates_everywhere = _find("torch.autograd", "_is_checkpoint_valid")
version_of = operator.attrgetter("_version")  # Counts changes in place. An inference tensor has none.
_OpOverload = _find("torch._ops", "OpOverload")
TO_COPY = _find("torch", "ops.aten._to_copy.default")
PIN_MEMORY = _find("torch", "ops.aten._pin_memory.default")
NO_TORCH_FUNCTION = _find("torch._C", "_disabled_torch_function_impl")
NoSubclassFunctions = _find("torch._C", "DisableTorchFunctionSubclass")  # A context.
torch_function_modes = _find("torch.overrides", "_get_current_function_mode_stack")
innermost_function_mode = _find("torch.overrides", "_get_current_function_mode")
_disable_dynamo = _find("torch", "_disable_dynamo")
_MODULE_CALL = _find("torch.nn", "Module._call_impl.__code__")
_frame_callback = _find("torch._C", "_dynamo.eval_frame.get_eval_frame_callback")
_compilation = _find("torch._guards", "CompileContext.try_get")


def is_traced() -> bool:
    """Whether a compiler, a dispatch mode or `torch.jit.trace` watches the operators.

    Each must see functional ones. Selective checkpointing, for one, skips an operator whose result it kept,
    and a skipped native one would leave its output unwritten.
    """
    return torch.compiler.is_dynamo_compiling() or count_dispatch_modes() > 0 or jit_trace() is not None


def is_compiler_looking() -> bool:
    """Whether the caller is Dynamo itself, inspecting a frame's arguments, and not code that it traces."""
    return not torch.compiler.is_dynamo_compiling() and _compilation() is not None


def without_torch_function(op: Any) -> Callable[..., Any]:
    """Calls the operator without the `__torch_function__` check, which is slow for non-tensors."""
    return functools.partial(_call_boxed, op._handle)


class AttentionKernel(NamedTuple):
    """The two operators of one of `scaled_dot_product_attention`'s back ends."""

    forward: Callable[..., Any]
    backward: Callable[..., Any]


def _attention_kernel(name: str) -> AttentionKernel:
    backward = _find("torch", f"ops.aten._scaled_dot_product_{name}_backward.default")
    return AttentionKernel(_find("torch", f"_scaled_dot_product_{name}"), without_torch_function(backward))


ATTENTION_KERNELS = {
    "cudnn": _attention_kernel("cudnn_attention"),
    "flash": _attention_kernel("flash_attention"),
    "efficient": _attention_kernel("efficient_attention"),
    "cpu_flash": _attention_kernel("flash_attention_for_cpu"),
}
VARLEN_KERNEL = AttentionKernel(
    without_torch_function(_find("torch", "ops.aten._flash_attention_forward.default")),
    without_torch_function(_find("torch", "ops.aten._flash_attention_backward.default")),
)
attention_backend = _find("torch", "_fused_sdp_choice")  # The `SDPBackend` that torch would use, as a number.
set_grad_mode = _find("torch._C", "_set_grad_enabled")  # Without the cost of a context manager.
no_autocast = _find("torch._C", "_DisableAutocast")  # For every device, and far quicker than torch.autocast.


def is_transformed() -> bool:
    """Whether a transform of torch.func or forward-mode AD is running."""
    return is_func_transforming() or dual_level() >= 0


def refuse_tangents(arguments: Iterable[Any]) -> None:
    """Raises if an argument has a tangent. Dynamo sees none, so it always raises and runs eagerly."""
    if torch.compiler.is_dynamo_compiling():
        raise unsupported(FORWARD_MODE)
    tensors = [] if _is_excluded(_AUTOGRAD) else tensors_among(arguments)  # There `unpack_dual` fails.
    if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        raise unsupported(FORWARD_MODE)


def refuse_transforms(arguments: Iterable[Any]) -> None:
    """Raises under a transform that an autograd function of ours does not support."""
    if is_func_transforming():
        raise unsupported(FUNC)
    if not torch.compiler.is_dynamo_compiling() and jit_trace() is not None:
        raise unsupported(JIT_TRACE)
    if dual_level() >= 0:
        refuse_tangents(arguments)


def refuse_batches(arguments: Iterable[Any]) -> None:
    """Raises if an argument is batched by `vmap` or by `is_grads_batched`."""
    if any(_is_batched(tensor) or _is_legacy_batched(tensor) for tensor in tensors_among(arguments)):
        raise unsupported(FUNC) from None


def apply_eagerly(function: Any, records: bool, *arguments: Any) -> Any:
    """`refuse_transforms`, then `function.apply` without its slow wrapper.

    Unless it `records` for backward, `forward` gets no context.
    """
    if is_func_transforming() or dual_level() >= 0 or jit_trace() is not None:
        refuse_transforms(arguments)
    if not records:
        return function.forward(None, *arguments)
    for argument in arguments:
        if type(argument) is Tensor and _is_func_wrapper(argument):
            return function.apply(*arguments)  # It outlived its transform, and `apply` unwraps it.
    return super(torch.autograd.Function, function).apply(*arguments)  # type: ignore[misc]


def creates_graph() -> bool:
    """Whether a backward pass with `create_graph=True` is running, even if it is compiled.

    A compiled one hides in an autograd function's `forward`, which turns both modes of differentiation off.
    """
    if backward_pass() < 0:
        return False
    return torch.is_grad_enabled() or (
        retains_graph() and not _is_forward_ad_enabled() and not torch.is_inference_mode_enabled()
    )


def take_saved(ctx: Any) -> tuple[list[Any], bool]:
    """In backward: the saved tensors, and whether this is their last use. If so, `ctx` lets go of them."""
    saved = list(ctx.saved_tensors)
    if is_traced() or retains_graph():
        return saved, False
    ctx.maybe_clear_saved_tensors()
    return saved, True


def saves_privately() -> bool:
    """In forward: whether autograd alone will hold what is saved. A hook may return its own memory."""
    return not is_traced() and saving_hooks() is None


def saving_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """The innermost saved-tensor hooks: one that packs, and one that unpacks."""
    return _saving_hooks(True)


def local_shard(dtensor: Any) -> Tensor:
    """A DTensor's local tensor itself, of whatever class, and not an alias of it."""
    return dtensor._local_tensor


def local_shards(tensors: list[Tensor]) -> list[Tensor]:
    """Replaces each DTensor with its local tensor, and keeps the other tensors."""
    return list(map(getattr, tensors, itertools.repeat("_local_tensor"), tensors))


def specs_of(tensors: list[Tensor]) -> list[Any]:
    """Each DTensor's immutable spec (mesh, placements and shape), or None for another tensor."""
    return list(map(getattr, tensors, itertools.repeat("_spec"), itertools.repeat(None)))


def placements_of(tensors: list[Tensor]) -> list[Any]:
    """Each DTensor's placements, or None for another tensor."""
    return list(map(getattr, specs_of(tensors), itertools.repeat("placements"), itertools.repeat(None)))


def group_named(name: str) -> Any:
    """The process group with this `group_name`. Found late: a build of torch may lack torch.distributed."""
    return _find("torch._C", "_distributed_c10d._resolve_process_group")(name)


def _is_recorded_forward(frame: FrameType) -> bool:
    """Whether it is the `forward` of an autograd function that will get a backward."""
    code = frame.f_code
    if code.co_name != "forward" or not code.co_argcount or code.co_varnames[0] == "self":
        return False
    ctx = frame.f_locals.get(code.co_varnames[0])
    return isinstance(ctx, BackwardCFunction) and bool(ctx.next_functions)


def is_in_reentrant_checkpoint() -> bool:
    """Whether this is either run of code that an autograd function runs again in its backward.

    Only a function's `forward` and inference mode turn forward-mode AD off, so other calls read no stack.
    """
    if _is_forward_ad_enabled():
        return backward_pass() >= 0 and "checkpoint" in type(_running_node()).__name__.lower()
    if torch.is_inference_mode_enabled():
        return False
    return any(_is_recorded_forward(frame) for frame, _ in traceback.walk_stack(sys._getframe()))


def constant_when_compiled(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the second that importing the compiler takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def never_compiled(function: Function) -> Function:
    """`torch.compiler.disable`, which imports the compiler only when the function is first called."""
    return _disable_dynamo(function)


def is_class_forward(module: nn.Module, method: object) -> bool:
    return (
        isinstance(method, MethodType)
        and method.__self__ is module
        and method.__func__ is type(module).forward
    )


def outermost_module(module: nn.Module) -> nn.Module:
    """The outermost module that this thread is calling, or `module` if there is none."""
    calls = [frame for frame, _ in traceback.walk_stack(None) if frame.f_code is _MODULE_CALL]
    return calls[-1].f_locals["self"] if calls else module


def has_global_hooks() -> bool:
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def is_hooked(
    module: nn.Module, by_forward_hooks: bool = True, by_pre_hooks: bool = True, by_forward: bool = True
) -> bool:
    """Whether calling the module would run more than its class's `forward`."""
    return bool(
        (by_forward_hooks and module._forward_hooks)
        or (by_pre_hooks and module._forward_pre_hooks)
        or module._backward_hooks
        or module._backward_pre_hooks
        or has_global_hooks()
        or (
            by_forward
            and "forward" in module.__dict__
            and not is_class_forward(module, module.__dict__["forward"])
        )
        or module._compiled_call_impl is not None
        or type(module).__call__ is not nn.Module.__call__
        or type(module)._call_impl is not nn.Module._call_impl
    )


def is_dynamo_watching() -> bool:
    """In plain Python: whether Dynamo is offered each function that is called from here."""
    return _frame_callback() is not None


def parametrizations_of(module: nn.Module, name: str) -> Any:
    """One tensor's parametrizations, or None. `is_parametrized` is slower: it catches an exception."""
    found: Any = module._modules.get("parametrizations")
    return found[name] if isinstance(found, nn.ModuleDict) and name in found else None


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return list(module._forward_hooks.values())


def module_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """The module's hooks of every kind, without the global ones."""
    kinds = (
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
    )
    return [hook for hooks in kinds for hook in hooks.values()]


def is_compiled(module: nn.Module) -> bool:
    """Whether `module.compile()` has been called."""
    return module._compiled_call_impl is not None


def replace_forward_hook(module: nn.Module, old: object, new: Callable[..., Any]) -> None:
    """Swaps a hook, keeping its position and its handle."""
    module._forward_hooks.update({key: new for key, hook in module._forward_hooks.items() if hook is old})


def forward_pre_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return list(module._forward_pre_hooks.values())


def new_wrapper(cls: Any, like: Tensor, dtype: torch.dtype, memory_error: str) -> Any:
    """A tensor without memory, whose class serves every operator through `__torch_dispatch__`.

    Native code that asks for its address raises `memory_error`, where it would follow a null pointer.
    """
    wrapper = Tensor._make_wrapper_subclass(cls, like.shape, like.stride(), dtype=dtype, device=like.device)
    if type(like) is Tensor and not like.is_meta:  # A compiler reads the addresses of its stand-ins.
        _set_memory_error(Tensor.untyped_storage(wrapper)._cdata, memory_error)
    return wrapper


class PlainAsParameter:
    """For a tensor subclass with `read()`: `nn.Parameter(it)` becomes a plain parameter with those values.

    `nn.Parameter` keeps a subclass's type, and marks an alias of it with this attribute.
    """

    @property
    def _is_param(self) -> bool:
        return False

    @_is_param.setter
    def _is_param(self: Any, value: bool) -> None:
        with torch.no_grad():
            torch.utils.swap_tensors(self, nn.Parameter(self.read(), self.requires_grad))


def written_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that the operator's schema says it mutates, with lists flattened."""
    parameters = op._schema.arguments
    given = dict(zip([parameter.name for parameter in parameters], args, strict=False)) | kwargs
    written = [given.get(slot.name) for slot in parameters if slot.alias_info and slot.alias_info.is_write]
    return [item for value in written for item in (value if isinstance(value, (list, tuple)) else [value])]


def is_pure_operator(op: object) -> bool:
    return isinstance(op, _OpOverload) and not op._schema.is_mutable


def will_accumulate(node: Any) -> bool:
    """In backward: whether this pass adds to the `.grad` of the leaf that has this node."""
    try:
        return _will_execute(node)
    except RuntimeError:  # `autograd.grad` returns that leaf's gradient instead.
        return False


def has_tensor_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def has_node_hooks(node: Any) -> bool:
    """Whether an autograd node has Python hooks or pre-hooks. Only a new hook's handle shows them."""
    for register in node.register_prehook, node.register_hook:
        with register(lambda *_: None) as handle:
            if len(handle.hooks_dict_ref()) > 1:
                return True
    return False


def is_empty_sparse(tensor: Tensor) -> bool:
    return tensor.is_sparse and tensor._nnz() == 0


def is_captured(node: Any) -> bool:
    """In backward: whether this pass is an `autograd.grad` that returns the gradient of this leaf's node."""
    try:
        _will_execute(node)
    except RuntimeError:
        return True
    return False


class PipelineStep(NamedTuple):
    """What a schedule of `torch.distributed.pipelining` is doing."""

    scales_gradients: bool  # It will divide each `.grad` by the number of microbatches.
    in_weight_pass: bool  # The second half of a split backward, which is an `autograd.grad`.


def pipeline_step() -> PipelineStep:
    """Read from the stack of every thread, since a CUDA backward does not run in its caller's."""
    if not hasattr(torch.distributed, "pipelining"):
        return PipelineStep(False, False)
    frames: dict[str, FrameType] = {}
    for innermost in sys._current_frames().values():
        for frame, _ in traceback.walk_stack(innermost):
            if frame.f_globals.get("__package__") == "torch.distributed.pipelining":
                frames[frame.f_code.co_name] = frame
    schedule = frames["_step_microbatches"].f_locals["self"] if "_step_microbatches" in frames else None
    scales = schedule is not None and schedule.scale_grads and schedule._n_microbatches > 1
    return PipelineStep(scales, "stage_backward_weight" in frames)


class ShardedParameter(NamedTuple):
    """What FSDP2 holds of a parameter."""

    state: Any
    module: nn.Module
    name: str

    def local(self) -> Tensor:
        return local_shard(self.state.sharded_param)

    def gathered_dtype(self) -> torch.dtype:
        """Known once FSDP2 has begun to gather."""
        return self.state.param_dtype or self.state.orig_dtype

    def skip_reason(self) -> str:
        """How it differs from a tensor that is sharded along its first axis and gathered whole, or ""."""
        state = self.state
        if state.is_dtensor or state.fsdp_placement.dim != 0:
            return "is sharded along another axis"
        if state.post_forward_mesh_info not in (None, state.mesh_info):
            return "has an integer reshard_after_forward"
        return "is offloaded" if state.offload_to_cpu else ""

    def holds_gradient(self) -> bool:
        """Whether the unsharded parameter has a gradient that is not reduced yet."""
        whole = getattr(self.state, "_unsharded_param", None)
        return whole is not None and whole.grad is not None

    def gather_with(self, hooks: dict[str, Callable[..., Any]]) -> None:
        """Once it is resharded: FSDP2 gathers through these hooks of its shard, if any, into new buffers."""
        state = self.state
        for name in vars(state).pop("_te_hooks", ()):
            vars(self.local()).pop(name, None)
        if hooks:
            state._te_hooks = hooks
            state.__class__ = _keeping_hooks(state.__class__)
        vars(state).pop("_unsharded_param", None)
        state.all_gather_outputs = []
        state._init_extensions()


@functools.cache
def _keeping_hooks(state_class: Any) -> Any:
    """FSDP2 looks for all-gather hooks on the shard, which `Module._apply`, a load or padding may replace.

    It is not told of an `_apply` on a part of its module. So this subclass hooks the shard at each look.
    """
    if hasattr(state_class, "_te_hooks"):
        return state_class
    plain_shard = state_class._sharded_local_tensor.fget

    def hooked_shard(state: Any) -> Tensor:
        shard = plain_shard(state)
        vars(shard).update(state._te_hooks)
        return shard

    members = {"_te_hooks": {}, "_sharded_local_tensor": property(hooked_shard)}
    return type(state_class.__name__, (state_class,), members)


def fsdp_groups(module: Any) -> list[list[ShardedParameter]]:
    """For a module given to `fully_shard`: the parameters of each all-gather, in order."""
    state = module._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [
        [
            ShardedParameter(param, param._module_info.module, param._module_info.param_name)
            for param in group.fsdp_params
        ]
        for group in groups
        if group is not None
    ]


class UnscalingOptimizer(torch.optim.Optimizer):
    """`GradScaler` leaves the unscaling and skipping to it, and so does not wait for the GPU."""

    _step_supports_amp_scaling = True

    def _scaling(self) -> tuple[Tensor | None, Tensor | None]:
        """During a scaler's step: the scale, unless it has been taken out, and a flag for an overflow."""
        found_inf = getattr(self, "found_inf", None)  # The integer 0 if there is no gradient.
        return getattr(self, "grad_scale", None), found_inf if isinstance(found_inf, Tensor) else None


class NotifiedOfLoads(nn.Module):
    """A module whose `_te_after_load` runs when a `state_dict` was loaded into it.

    Unlike a registered hook, this reaches a module that got its class without being built.
    """

    def _te_after_load(self) -> None:
        raise NotImplementedError

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._te_after_load()
