"""Watches what the PyTorch backend's kernels ask of PyTorch, inside a server.

Each call runs on the CPU, where its indices and results are looked at. One call of each kind also
runs on `meta` tensors, which take the paths of a GPU, and have no values that a kernel could read.
"""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from teletensor._torch_backend.kernels import KERNELS
from teletensor._torch_backend.queue import Queue

META = torch.device("meta")
# These take a tensor, a dimension and an index.
ALONG_A_DIMENSION = ("gather", "scatter", "index_select", "index_add", "index_copy")
DIVISIONS = {"div", "floor_divide", "remainder"}


def tensors_in(tree):
    return [it for it in tree_leaves(tree) if isinstance(it, torch.Tensor)]


class Indices(TorchDispatchMode):
    """Finds the numbers on which a kernel of CUDA would assert or trap."""

    def __init__(self, note):
        super().__init__()
        self.note = note

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__.rstrip("_")
        bounded = []
        if name.startswith(ALONG_A_DIMENSION):
            bounded = [(args[2], args[0].shape[args[1]] if args[0].dim() else 1)]
        elif name in ["index", "index_put", "_index_put_impl"]:
            bounded = [it for it in zip(args[1], args[0].shape, strict=False) if it[0] is not None]
        divides = name in DIVISIONS and not args[0].is_floating_point()
        if divides and (torch.as_tensor(args[1]) == 0).any():
            self.note(f"fault: {op} divides by zero")
        for index, size in bounded:
            self.note(f"indexed: {name}")
            if ((index < 0) | (index >= size)).any():
                self.note(f"fault: {op} has an index outside 0..{size}")
        return op(*args, **(kwargs or {}))


class OnDevice(TorchDispatchMode):
    """Refuses an op that has a tensor on the host, or whose result depends on values."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags)
        # Indexing has that tag for the sake of masks.
        if op is torch.ops.aten.index.Tensor:
            reads = any(it.dtype != torch.int64 for it in tensors_in(args[1]))
        assert not reads, f"{op} reads from the device"
        # The fused steps give nothing, and not all of them have a kernel for `meta`.
        is_step = op.overloadpacket.__name__.startswith(("_fused_sgd", "_fused_adam"))
        made = None if is_step else op(*args, **(kwargs or {}))
        assert all(it.is_meta for it in tensors_in([args, kwargs, made])), f"{op} uses the host"
        return made


class AsGpu(TorchFunctionMode):
    """Makes kernels take the paths of a GPU, on tensors that have values."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        is_asked = getattr(function, "__self__", None) is torch.Tensor.is_cpu
        return False if is_asked else function(*args, **(kwargs or {}))


def check_gpu_path(kernel, arguments, made):
    with AsGpu():
        assert not arguments[0].is_cpu
        found = kernel(*arguments)
    torch.testing.assert_close(found, made, rtol=1e-4, atol=1e-4, equal_nan=True)


def on_meta(argument):
    if isinstance(argument, torch.Tensor):
        shape, strides = argument.shape, argument.stride()
        return torch.empty_strided(shape, strides, dtype=argument.dtype, device=META)
    return META if isinstance(argument, torch.device) else argument


def kind_of(argument):
    if isinstance(argument, torch.Tensor):
        return argument.dtype, argument.numel() == 0
    return argument if isinstance(argument, bool | torch.dtype) else type(argument)


def replay(kernel, arguments, keywords):
    arguments, keywords = tree_map(on_meta, (arguments, keywords))
    with OnDevice():
        kernel(*arguments, **keywords)


def check_results(made, arguments, out):
    if out is not None:
        assert made is out, "it does not write to `out`"
        return
    seen = {it.untyped_storage().data_ptr() for it in tensors_in(arguments)}
    for result in (it for it in tensors_in(made) if it.numel() > 0):
        storage = result.untyped_storage()
        assert storage.data_ptr() not in seen, "a result shares its storage"
        assert storage.nbytes() == result.nbytes, "a result is not all of its storage"
        seen.add(storage.data_ptr())


def install(path):
    noted, replayed = set(), set()

    def note(line):
        if line not in noted:
            noted.add(line)
            with open(path, "a") as log:
                print(line, file=log)

    def audit(name, check, *arguments):
        try:
            check(*arguments)
        # Whatever it is, the test has to see it, and the op's own error may hide it.
        except Exception as error:  # noqa: BLE001
            note(f"fault: {name}: {str(error).splitlines()[0]}")

    def audited(name, kernel):
        def run(*arguments, **keywords):
            note(f"ran: {name}")
            kind = (name, *keywords, *map(kind_of, tree_leaves(arguments)))
            if kind not in replayed:
                replayed.add(kind)
                audit(f"{name} on meta", replay, kernel, arguments, keywords)
            with Indices(note):
                made = kernel(*arguments, **keywords)
            audit(name, check_results, made, arguments, keywords.get("out"))
            if name.startswith("attention") and arguments[0].dtype == torch.float32:
                audit(f"{name} as on a GPU", check_gpu_path, kernel, arguments, made)
            return made

        return run

    KERNELS.update({name: audited(name, kernel) for name, kernel in KERNELS.items()})
    audit("clamp on meta", replay, Queue(META).clamp, (torch.ones(3).int(), (0, 2)), {})
    audit("check_divisor on meta", replay, Queue(META).check_divisor, (torch.ones(3).int(),), {})
