"""`torch.compile` on the device: each captured graph is queued by one native call."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointPolicy

from teletensor import _native


def install() -> None:
    """Takes the graphs that touch the device away from Inductor, which has no code for it."""
    wrapper: Any = torch._TorchCompileInductorWrapper
    inductor = wrapper.__call__

    @functools.wraps(inductor)
    def compile_graph(self: Any, module: GraphModule, inputs: Sequence[Any], **options: Any) -> Any:
        values = [*inputs, *(node.meta.get("example_value") for node in module.graph.nodes)]
        if not any(_is_on_device(tensor) for tensor in _tensors(values)):
            return inductor(self, module, inputs, **options)
        # Importing Dynamo takes seconds, which a program that never compiles should not pay.
        from torch._dynamo.backends.common import aot_autograd

        backend = aot_autograd(
            fw_compiler=_compile, partition_fn=_partition, keep_inference_input_mutations=True
        )
        return backend(module, inputs)

    wrapper.__call__ = compile_graph


def _tensors(values: Any) -> Iterable[torch.Tensor]:
    return (value for value in tree_leaves(values) if isinstance(value, torch.Tensor))


def _is_on_device(tensor: torch.Tensor) -> bool:
    return tensor.device.type == "teletensor"


def _partition(joint: GraphModule, *args: Any, **kwargs: Any) -> tuple[GraphModule, GraphModule]:
    """Splits forward from backward. A checkpoint saves random results, and recomputes the rest.

    To draw them again, PyTorch would wrap them in ops that know only its own devices.
    """
    from torch._functorch.partitioners import default_partition

    for node in joint.graph.nodes:
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            results = [user for user in node.users if user.target is operator.getitem]
            for each in (node, *results):
                if "recompute" in each.meta:
                    each.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return default_partition(joint, *args, **kwargs)


def _compile(module: GraphModule, _inputs: Sequence[Any]) -> Callable[[list[Any]], Any]:
    """Compiles a forward or backward graph of ATen ops."""
    is_replayable = all(_is_replayable(node) for node in module.graph.nodes)
    _keep_traced_layouts(module)
    function = _native.Graph(module.forward) if is_replayable else module.forward

    def run(inputs: list[Any]) -> Any:
        return function(*inputs)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _is_replayable(node: Node) -> bool:
    """Whether all that a node does is in the kernels that it runs on the device."""
    tensors = _tensors(node.meta.get("val"))
    if node.op == "output":
        return True
    if node.op == "placeholder":
        return all(_is_on_device(each) or (each.is_cpu and each.dim() == 0) for each in tensors)
    # A custom op is any Python at all, and a higher-order op has graphs that are not seen here.
    if isinstance(node.target, torch._ops.OperatorBase):
        namespace = getattr(node.target, "namespace", None)
        if namespace not in ("aten", "prims") or "_print" in str(node.target):
            return False
        # A graph changes its inputs by `copy_`. The others point one elsewhere, with no kernel.
        is_mutation = getattr(getattr(node.target, "_schema", None), "is_mutable", False)
        if is_mutation and node.target is not torch.ops.aten.copy_.default:
            return False
    return all(_is_on_device(tensor) for tensor in tensors)


def _keep_traced_layouts(module: GraphModule) -> None:
    """Makes each new tensor take the layout that it had when the graph was traced.

    Our kernels may choose other strides than fake tensors do, and a traced graph relies on those:
    `reshape` has become `view`, and `contiguous` has gone. Views then agree by themselves.
    """
    graph = module.graph
    for node in list(graph.nodes):
        value = node.meta.get("val")
        if not (isinstance(value, torch.Tensor) and _is_on_device(value) and _allocates(node)):
            continue
        order = _dense_order(value)
        if order is None or len(order) < 2:
            continue
        users = list(node.users)
        with graph.inserting_after(node):
            laid_out = graph.call_function(_lay_out, (node, order))
        for user in users:
            user.replace_input_with(node, laid_out)
    module.recompile()


def _allocates(node: Node) -> bool:
    if node.target is operator.getitem:
        return _allocates(node.all_input_nodes[0])
    if isinstance(node.target, torch._ops.OpOverload):
        return all(result.alias_info is None for result in node.target._schema.returns)
    return node.op == "call_function"


def _dense_order(tensor: torch.Tensor) -> tuple[int, ...] | None:
    """A fake tensor's dimensions, outermost first. None if it is not known to be dense."""
    sizes = [_hint(size) for size in tensor.shape]
    strides = [_hint(stride) for stride in tensor.stride()]
    order = sorted(range(tensor.dim()), key=lambda dim: -strides[dim])
    expected = 1
    for dim in reversed(order):
        if sizes[dim] != 1 and strides[dim] != expected:
            return None
        expected *= sizes[dim]
    return tuple(order) if expected > 0 else None


def _hint(size: int | torch.SymInt) -> int:
    """The size in the traced call, without a guard on it. 0 for one that depends on data."""
    return size if isinstance(size, int) else int(size.node.hint or 0)


def _lay_out(tensor: torch.Tensor, order: tuple[int, ...]) -> torch.Tensor:
    if tensor.permute(order).is_contiguous() and tensor.storage_offset() == 0:
        return tensor
    result = torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device)
    return result.copy_(tensor)
