"""torch's private names stand in one module, so that following a new release of torch is one file's work."""

import ast
import re
from pathlib import Path

import pytest

import torchweld

SOURCE = Path(torchweld.__file__).parent
HOME = SOURCE / "_torch.py"
LISTED = """
    _acc _accelerator_getAccelerator _are_functorch_transforms_active _autograd _backward_hooks _backward_pre_hooks
    _base _buffers _C _cdata _compile_session_context _compiled_call_impl _config _construct_storage_from_data_pointer
    _ConvNd _CPUinfo _current_graph_task_id _current_level _decomp _device _disable_current_modes _disable_dynamo
    _DisableTorchDispatch _dispatch _dispatch_cache _dispatch_get_all_op_names _dispatch_has_kernel_for_dispatch_key
    _dispatch_keys _DropoutNd _DummyBackendModule _dynamo _dynamo_static_input_type _empty_strided_cpu
    _ExcludeDispatchKeyGuard _execution_engine _expr _forward_cls _forward_hooks _forward_pre_hooks _functorch
    _get_accelerator _get_current_dispatch_mode _get_current_function_mode_stack _get_deterministic_algorithms
    _get_sequence_nr _get_user_frame _global _guards _handle _has_storage _ImperativeEngine _init_flat_weights
    _is_any_autocast_enabled _is_checkpoint_valid _is_cow_tensor _is_make_fx_tracing _is_tracing _jvp_with_argnums
    _lazy_clone _len_torch_dispatch_stack _len_torch_function_stack _metrics _modules _nn _non_persistent_buffers_set
    _NormBase _op _ops _orig_mod _overloadname _parameters _parse_to _prims_common _python_dispatch _pytree
    _qkv_same_embed_dim _reinterpret_tensor _schema _select_conv_backend _sequence_nr _set_conj _set_neg
    _setup_privateuseone_for_python_backend _should_allow_numbers_as_tensors _storage_Use_Count _subclasses
    _swap_data_ptr_ _sympy _tensor_name _top_saved_tensors_default_hooks _TorchCompileInductorWrapper
    _unpool_output_size _untyped_storage _VariableFunctions _version _vjp_with_argnums
"""
# Private by their spelling only: named tuples' methods, and the names of operators, which are in torch's schemas.
PYTHONS_OWN = {"_replace", "_fields", "_asdict", "_make", "_getframe"}
NOT_TORCHS = ("llvm.", "aten.", "torch.ops.", "mkldnn.", "collector.")


def is_private(name):
    return re.match(r"_[A-Za-z]", name) is not None


def defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield node.name
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.keyword):
            yield node.arg


def used_in(tree, own):
    """The private names of torch's modules, and the private attributes that this code does not define."""
    for node in ast.walk(tree):
        if isinstance(node, (ast.Import, ast.ImportFrom)) and not getattr(node, "level", 0):
            for alias in node.names:
                path = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                yield from filter(is_private, path if path[0] == "torch" else ())
        elif isinstance(node, ast.Attribute) and is_private(node.attr):
            text = ast.unparse(node)
            is_foreign = text.startswith("torch.") or node.attr not in own
            if is_foreign and not text.startswith(NOT_TORCHS):
                yield node.attr


def test_no_other_module_has_one():
    trees = {path: ast.parse(path.read_text()) for path in SOURCE.rglob("*.py") if path != HOME}
    own = PYTHONS_OWN.union(*map(defined_in, trees.values()))
    found = {str(path.relative_to(SOURCE)): sorted(used_in(tree, own)) for path, tree in trees.items()}
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "code", ["torch._C._is_tracing()", "x._version", "from torch.utils import _pytree", "import torch._dynamo"]
)
def test_the_search_finds_each_way_to_reach_one(code):
    assert list(used_in(ast.parse(code), PYTHONS_OWN))


def test_the_list_is_whole():
    assert set(re.findall(r"\b_[A-Za-z]\w*", HOME.read_text())) == set(LISTED.split())
