"""Every private name of torch that torchweld uses. A new release may move any of them, so they all stand here.

Whatever imports Dynamo is inside a function, since that import is slow and patches torch.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._decomp import get_decompositions as get_decompositions
from torch._dispatch.python import enable_python_dispatcher as enable_python_dispatcher
from torch._dispatch.python import no_python_dispatcher as no_python_dispatcher
from torch._functorch import eager_transforms
from torch._guards import TracingContext as TracingContext
from torch._ops import OpOverload as OpOverload
from torch._prims_common import suggest_memory_format as suggest_memory_format
from torch._subclasses import fake_tensor as fake_tensor
from torch.autograd import forward_ad
from torch.fx.experimental import _config
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.nn.modules import activation, batchnorm, conv, dropout
from torch.utils import _python_dispatch, _pytree, backend_registration
from torch.utils._device import DeviceContext as DeviceContext
from torch.utils._sympy import functions
from torch.utils._sympy.printers import PythonPrinter as PythonPrinter

_C: Any = torch._C
pytree, shape_config, size_functions = _pytree, _config, functions
LIBRARY_PATH: str = _C.__file__


class Attribute(NamedTuple):
    """One that torchweld replaces."""

    owner: Any
    name: str

    def get(self) -> Any:
        return getattr(self.owner, self.name)

    def set(self, value: object) -> None:
        setattr(self.owner, self.name, value)


SELECT_CONV_BACKEND = Attribute(_C, "_select_conv_backend")
IS_MAKE_FX_TRACING = Attribute(activation, "_is_make_fx_tracing")
COMPILE_SESSION = Attribute(torch.compiler, "_compile_session_context")
AUTOGRAD_ENGINE = Attribute(torch.autograd.Variable, "_execution_engine")
ACCELERATOR = Attribute(_C, "_accelerator_getAccelerator")
ACCELERATOR_OR_CPU = Attribute(_C, "_get_accelerator")
INDUCTOR_BACKEND = Attribute(torch._TorchCompileInductorWrapper, "__call__")
GRADIENT_TRANSFORMS = [
    Attribute(eager_transforms, name) for name in ("grad_and_value_impl", "_vjp_with_argnums", "_jvp_with_argnums")
]


def shape_environment(**options: Any) -> ShapeEnv:
    """One that does not look for the user's line behind each guard. To know whose a line is, torch imports Inductor."""
    environment = ShapeEnv(**options)
    vars(environment)["_get_user_frame"] = lambda: None
    return environment


# Modes
TorchDispatchMode = _python_dispatch.TorchDispatchMode
current_dispatch_mode = _python_dispatch._get_current_dispatch_mode
current_function_modes = torch.overrides._get_current_function_mode_stack
disable_current_modes = _python_dispatch._disable_current_modes
DisableTorchDispatch, DisableTorchFunction = _C._DisableTorchDispatch, _C.DisableTorchFunction
ExcludeDispatchKeys = _C._ExcludeDispatchKeyGuard
count_dispatch_modes: Callable[[], int] = _C._len_torch_dispatch_stack
count_function_modes: Callable[[], int] = _C._len_torch_function_stack
are_transforms_active: Callable[[], bool] = _C._are_functorch_transforms_active
is_jit_tracing: Callable[[], bool] = _C._is_tracing
is_any_autocast_enabled: Callable[[], bool] = _C._is_any_autocast_enabled
is_deterministic: Callable[[], bool] = _C._get_deterministic_algorithms


def is_in_forward_ad() -> bool:
    return forward_ad._current_level >= 0


# Operators
schema_of: Callable[[OpOverload], torch.FunctionSchema] = operator.attrgetter("_schema")
overload_name_of: Callable[[OpOverload], str] = operator.attrgetter("_overloadname")
native_callable_of: Callable[[OpOverload], Callable[..., Any]] = operator.attrgetter("_op")
redispatch_of: Callable[[OpOverload], Callable[..., Any]] = operator.attrgetter("_handle.redispatch_boxed")
dispatch_cache_of: Callable[[OpOverload], dict[object, object]] = operator.attrgetter("_dispatch_cache")
all_operator_names: Callable[[], list[str]] = _C._dispatch_get_all_op_names
has_kernel: Callable[[str, str], bool] = _C._dispatch_has_kernel_for_dispatch_key
allows_numbers_as_tensors: Callable[[str], bool] = _C._should_allow_numbers_as_tensors
VariableFunctions, parse_to = _C._VariableFunctions, _C._nn._parse_to
unpool_output_size = F._unpool_output_size  # type: ignore[attr-defined]

# Tensors and storages
TensorBase, StorageBase = _C.TensorBase, _C.StorageBase
version_of: Callable[[Tensor], int] = operator.attrgetter("_version")
base_of: Callable[[Tensor], Tensor | None] = operator.attrgetter("_base")
native_address_of: Callable[[Tensor | torch.UntypedStorage], int] = operator.attrgetter("_cdata")
untyped_storage_of: Callable[[torch.TypedStorage], torch.UntypedStorage] = operator.attrgetter("_untyped_storage")
unsimplified_expression_of: Callable[[torch.SymInt], Any] = operator.attrgetter("node._expr")
list_flat_weights: Callable[[torch.nn.RNNBase], None] = operator.methodcaller("_init_flat_weights")
lazy_clone: Callable[[Tensor], Tensor] = torch._lazy_clone
is_copy_on_write: Callable[[Tensor], bool] = _C._is_cow_tensor
has_storage: Callable[[Tensor], bool] = _C._has_storage
is_legacy_batched: Callable[[Tensor], bool] = _C._functorch.is_legacy_batchedtensor
dispatch_keys_of: Callable[[Tensor], torch.DispatchKeySet] = _C._dispatch_keys
empty_strided_cpu = _C._dynamo.guards._empty_strided_cpu  # which skips the dispatcher
reinterpret = _C._dynamo.guards._reinterpret_tensor  # likewise: `as_strided`, but no view to autograd
set_conj, set_neg, storage_at = _C._set_conj, _C._set_neg, _C._construct_storage_from_data_pointer
swap_memory: Callable[[torch.UntypedStorage, torch.UntypedStorage], None] = _C.StorageBase._swap_data_ptr_


def use_count_of(storage: torch.UntypedStorage) -> int:
    return _C._storage_Use_Count(storage._cdata)


# Autograd
ImperativeEngine = _C._ImperativeEngine
gradient_hooks_of: Callable[[Tensor], dict[int, Any] | None] = operator.attrgetter("_backward_hooks")
sequence_number_of: Callable[[Any], int] = operator.methodcaller("_sequence_nr")
next_sequence_number: Callable[[], int] = torch.autograd._get_sequence_nr
wants_all_gradients: Callable[[], bool] = torch.autograd._is_checkpoint_valid


def is_in_backward() -> bool:
    return _C._current_graph_task_id() != -1


def saved_tensors_have_hooks() -> bool:
    """As under checkpointing, which counts and recomputes what eager saves for backward."""
    return _C._autograd._top_saved_tensors_default_hooks(False) is not None


def function_behind(node: object) -> type | None:
    """The `autograd.Function` that made this node, if one did."""
    return getattr(node, "_forward_cls", None)


# Modules
ConvNd, NormBase, DropoutNd = conv._ConvNd, batchnorm._NormBase, dropout._DropoutNd
MODULES, PARAMETERS, BUFFERS = "_modules", "_parameters", "_buffers"
UNSAVED_BUFFERS, COMPILED_CALL, COMPILED_ORIGINAL = "_non_persistent_buffers_set", "_compiled_call_impl", "_orig_mod"
FORWARD_PRE_HOOKS, FORWARD_HOOKS = "_forward_pre_hooks", "_forward_hooks"
HOOK_TABLES = (FORWARD_PRE_HOOKS, FORWARD_HOOKS, "_backward_pre_hooks", "_backward_hooks")
has_one_projection: Callable[[nn.MultiheadAttention], bool] = operator.attrgetter("_qkv_same_embed_dim")
pruned_name_of: Callable[[Any], str] = operator.attrgetter("_tensor_name")


def global_hook_tables() -> list[dict[int, Any]]:
    return [getattr(nn.modules.module, f"_global{kind}") for kind in HOOK_TABLES]


# A backend in Python
DeviceGuard, create_empty_tensor = _C._acc.DeviceGuard, _C._acc.create_empty_tensor
BackendModule = backend_registration._DummyBackendModule
set_up_backend = backend_registration._setup_privateuseone_for_python_backend


def cores_by_node(are_logical: bool) -> list[list[int]]:
    """As torch's launcher sees them."""
    from torch.backends.xeon.run_cpu import _CPUinfo

    found = _CPUinfo()
    return found.node_logical_cores if are_logical else found.node_physical_cores


# Dynamo
STATIC_MARK = "_dynamo_static_input_type"
dict_version: Callable[[dict[Any, Any]], int] = _C._dynamo.guards.dict_version
disable_dynamo = torch._disable_dynamo  # unlike torch.compiler.disable, it does not import Dynamo until it is called
frame_callback = _C._dynamo.eval_frame.get_eval_frame_callback  # set while Dynamo watches for frames


def dynamo() -> Any:
    import torch._dynamo

    return torch._dynamo


def is_static_input(example: object) -> bool:
    return bool(getattr(example, STATIC_MARK, None))


def recompile_reason() -> str:
    """While Dynamo compiles a frame, the guard that failed, such as "0/0: self.scale == 2  # a comment"."""
    return dynamo().utils.get_metrics_context()._metrics.get("recompile_reason") or ""


def aot_backend(compile_graph: Callable[[torch.fx.GraphModule], Any]) -> Callable[[Any, Sequence[Any]], Any]:
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.aot_autograd import make_boxed_func

    return aot_autograd(fw_compiler=lambda graph, _: make_boxed_func(compile_graph(graph)))
