"""Runs an op that the device lacks on this machine's CPU, counts it, and says what it cost."""

import contextlib
import hashlib
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from teletensor import _native, _schema

_CPU = torch.device("cpu")
_META = torch.device("meta")

# Above this, a call is checked before its operands are downloaded.
_PROBE_BYTES = 1 << 20

# As on any accelerator, these take indices, lengths or probabilities from the CPU.
_TAKE_CPU_TENSORS = {
    "index",
    "index_put",
    "index_put_",
    "_index_put_impl_",
    "_ctc_loss",
    "_ctc_loss_backward",
    "bernoulli_",
}

# These update their running statistics, though their schemas do not say so.
_UPDATE_STATISTICS = {"native_batch_norm", "batch_norm_update_stats"}

_counts: Counter[int] = Counter()
_calls: Counter[str] = Counter()


def count(device: int) -> int:
    """How many of a device's ops have run on the CPU."""
    return _counts[device]


def calls() -> Counter[str]:
    """How often each op has run on the CPU, for all devices."""
    return _calls.copy()


def run(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    """Downloads the operands, runs `op`, and uploads what it wrote and what it returned."""
    started = time.perf_counter()
    device = _schema.device_of(args, kwargs)
    given = _schema.bind(op, args, kwargs)
    _check_supported(op, device, given)
    outs = _schema.outs(op)
    inputs = _schema.tensors(value for name, value in given.items() if name not in outs)
    received = sum(tensor.nbytes for tensor in inputs if not tensor.is_cpu)
    if received > _PROBE_BYTES:
        _probe(op, given)

    local = {
        name: _move(value, _CPU, _blank if name in outs else _download)
        for name, value in given.items()
    }
    with _seeded(op, device):
        result = _call(op, local)

    written = _written(op, given)
    uploaded = [local[name] for name in written]
    returns = op._schema.returns
    results = [result] if len(returns) == 1 else list(result or ())
    for tensor in _schema.tensors(results):
        if tensor.layout != torch.strided or tensor.is_quantized:
            raise NotImplementedError(
                f"{_schema.name(op)} makes a sparse or quantized tensor, which {device} cannot hold: "
                "move its input to the CPU first"
            )
    for name in written:
        _write_back(given[name], local[name])
    for place, returned in enumerate(returns):
        if returned.alias_info is None:
            uploaded.append(results[place])
            results[place] = _move(results[place], device, lambda tensor: tensor.to(device))
        else:
            results[place] = given[_aliased(op, returned)]

    sent = sum(tensor.nbytes for tensor in _schema.tensors(uploaded))
    _record(op, device, received, sent, time.perf_counter() - started)
    return results[0] if len(returns) == 1 else tuple(results) or None


def _check_supported(op: OpOverload, device: torch.device, given: dict[str, Any]) -> None:
    if op.is_view or torch.Tag.inplace_view in op.tags:
        # Its result would be a view of the copy, and writes through it would be lost.
        raise NotImplementedError(f"{device} lacks the view {_schema.name(op)}: use it on the CPU")
    if op.namespace == "aten":
        operands = _schema.tensors(given.values())
        if op.overloadpacket.__name__ in _TAKE_CPU_TENSORS:
            first = next(operands)
            if first.device != device:
                raise _schema.mixed_devices(first.device, device)
            operands = (tensor for tensor in operands if not tensor.is_cpu)
        _schema.check_devices(device, operands)


def _probe(op: OpOverload, given: dict[str, Any]) -> None:
    """Raises the CPU's error for a call whose shapes are wrong, with no download."""

    def attempt(device: torch.device) -> None:
        def stand_in(tensor: Tensor) -> Tensor:
            return tensor if tensor.is_cpu else torch.zeros_like(tensor, device=device)

        _call(op, {name: _move(value, device, stand_in) for name, value in given.items()})

    reads_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    has_cpu_operand = any(tensor.is_cpu for tensor in _schema.tensors(given.values()))
    if op.namespace != "aten" or has_cpu_operand or reads_values.intersection(op.tags):
        return
    try:
        attempt(_META)
    except (AssertionError, IndexError, RuntimeError, TypeError, ValueError) as error:
        # A meta kernel may be missing or need values, and words its errors in its own way.
        if isinstance(error, NotImplementedError) or "meta" in str(error).lower():
            return
    else:
        return
    attempt(_CPU)


def _download(tensor: Tensor) -> Tensor:
    copy = tensor.cpu()
    if copy.is_contiguous() and not tensor.is_contiguous():
        # `det` and `solve` transpose a matrix if it is contiguous, and their gradients ask again.
        return copy.new_empty(*copy.shape, 2).select(-1, 0).copy_(copy)
    return copy


def _blank(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, device=_CPU)


def _move(value: Any, device: torch.device, convert: Callable[[Tensor], Tensor]) -> Any:
    """An argument or a result, as it is for `device`."""
    if isinstance(value, Tensor):
        return convert(value)
    if isinstance(value, list | tuple):
        return [_move(each, device, convert) for each in value]
    if isinstance(value, torch.device) and value.type == _schema.DEVICE_TYPE:
        return device
    return value


def _call(op: OpOverload, given: dict[str, Any]) -> Any:
    # The dispatcher unwraps the number in `x % 2`, but only a few overloads take one back.
    takes_numbers = torch._C._should_allow_numbers_as_tensors(op.overloadpacket.__name__)
    args, kwargs = [], {}
    for argument in op._schema.arguments:
        if argument.name not in given:
            continue
        value = given[argument.name]
        is_number = isinstance(value, int | float | complex)
        if is_number and not takes_numbers and str(argument.type) in ("Tensor", "Optional[Tensor]"):
            other = [*_schema.tensors(given.values())][-1]
            dtype = torch.result_type(other, value)
            value = torch.scalar_tensor(value, dtype=dtype, device=_CPU)
        if argument.kwarg_only:
            kwargs[argument.name] = value
        else:
            args.append(value)
    return op(*args, **kwargs)


@contextlib.contextmanager
def _seeded(op: OpOverload, device: torch.device) -> Iterator[None]:
    """Makes a random op follow the device's seed, and leave the CPU's generator as it was."""
    if torch.Tag.nondeterministic_seeded not in op.tags:
        yield
        return
    seed, drawn = _native.rng_state(device.index)
    _native.set_rng_state(device.index, seed, drawn + 1)
    digest = hashlib.blake2b(f"{seed} {drawn}".encode(), digest_size=7).digest()
    with torch.random.fork_rng(devices=[], device_type="cpu"):
        torch.default_generator.manual_seed(int.from_bytes(digest, "little"))
        yield


def _written(op: OpOverload, given: dict[str, Any]) -> list[str]:
    names = [
        each.name for each in op._schema.arguments if each.alias_info and each.alias_info.is_write
    ]
    if op.overloadpacket.__name__ in _UPDATE_STATISTICS and given.get("training", True):
        names += ["running_mean", "running_var"]
    return [name for name in names if given.get(name) is not None]


def _write_back(target: Any, source: Any) -> None:
    for tensor, copy in zip(_schema.tensors([target]), _schema.tensors([source]), strict=True):
        if tensor.shape != copy.shape:
            tensor.resize_(copy.shape)
        tensor.copy_(copy)


def _aliased(op: OpOverload, returned: Any) -> str:
    """The name of the argument that a result is."""
    return next(
        each.name
        for each in op._schema.arguments
        if each.alias_info and each.alias_info.before_set == returned.alias_info.before_set
    )


def _record(op: OpOverload, device: torch.device, received: int, sent: int, seconds: float) -> None:
    _counts[device.index] += 1
    name = _schema.name(op)
    _calls[name] += 1
    if _calls[name] == 1:
        print(
            f"teletensor: {name} ran on this machine's CPU, as {device} has no kernel for the "
            f"call: {received:,} bytes down, {sent:,} bytes up, {seconds * 1e3:.1f} ms. "
            "Later calls are only counted, in teletensor.stats().",
            file=sys.stderr,
        )
