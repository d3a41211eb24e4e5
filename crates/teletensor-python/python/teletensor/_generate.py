"""Keeps transformers' `generate` from waiting a round trip for each token.

Every hook is private to transformers. One that is missing or has other parameters is left alone,
and `generate` then only waits more.
"""

import functools
import inspect
import math
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from types import ModuleType
from typing import Any

import torch

from teletensor import _imports, _latency
from teletensor._run_ahead import Plan, RunAheadStopCheck

# These keep nothing from one step to the next, so a call past the stop leaves no trace.
_STATELESS = frozenset(
    {
        "EosTokenCriteria",
        "MaxLengthCriteria",
        "MaxTimeCriteria",
        "StopStringCriteria",
        "EncoderNoRepeatNGramLogitsProcessor",
        "EncoderRepetitionPenaltyLogitsProcessor",
        "EpsilonLogitsWarper",
        "EtaLogitsWarper",
        "ExponentialDecayLengthPenalty",
        "ForcedBOSTokenLogitsProcessor",
        "ForcedEOSTokenLogitsProcessor",
        "InfNanRemoveLogitsProcessor",
        "LogitNormalization",
        "MinLengthLogitsProcessor",
        "MinNewTokensLengthLogitsProcessor",
        "MinPLogitsWarper",
        "NoBadWordsLogitsProcessor",
        "NoRepeatNGramLogitsProcessor",
        "RepetitionPenaltyLogitsProcessor",
        "SequenceBiasLogitsProcessor",
        "SuppressTokensAtBeginLogitsProcessor",
        "SuppressTokensLogitsProcessor",
        "TemperatureLogitsWarper",
        "TopKLogitsWarper",
        "TopPLogitsWarper",
        "TypicalLogitsWarper",
    }
)
# Cropping gives these back exactly. A static layer would keep the keys of the steps undone.
_CROPPABLE_LAYERS = frozenset({"DynamicLayer", "DynamicSlidingWindowLayer"})

_LOOP_PARAMETERS = {
    "GenerationMixin._sample": "self input_ids logits_processor stopping_criteria "
    "generation_config synced_gpus streamer model_kwargs",
    "DeferredStopCheck.__init__": "self input_ids max_length cache cache_is_returned streamer",
    "DeferredStopCheck.__call__": "self unfinished_sequences tokens length",
    "DeferredStopCheck.finish": "self",
    "DeferredStopCheck.is_supported": "device cache cache_is_returned is_assistant is_compiled",
    "_undo_generation_steps": "num_steps input_ids recorded",
}

# The plan of the decoding loop that this thread is in, if its tokens are on our device.
_plan: ContextVar[Plan | None] = ContextVar("plan", default=None)


def install() -> None:
    """Hooks transformers, now or when it is imported."""
    _imports.when_imported("transformers.generation.utils", _hook_generation)
    _imports.when_imported("transformers.masking_utils", _hook_masks)


def _parameters(module: ModuleType, path: str) -> list[str]:
    """The names of the parameters of a module's function. Empty if there is no such function."""
    try:
        function: Any = functools.reduce(getattr, path.split("."), module)
    except AttributeError:
        return []
    return list(inspect.signature(function).parameters)


def _hook_generation(module: ModuleType) -> None:
    if "device" in _parameters(module, "GenerationMixin._prepare_special_tokens"):
        mixin = module.GenerationMixin
        mixin._prepare_special_tokens = _checking_on_cpu(mixin._prepare_special_tokens)
    if "encoder_input_ids" in _parameters(module, "GenerationMixin._get_logits_processor"):
        mixin = module.GenerationMixin
        mixin._get_logits_processor = _without_unused_prompt(mixin._get_logits_processor)
    if all(_parameters(module, path) == names.split() for path, names in _LOOP_PARAMETERS.items()):
        module.GenerationMixin._sample = _with_plan(module.GenerationMixin._sample)
        vars(module)["DeferredStopCheck"] = _running_ahead(module.DeferredStopCheck)


def _hook_masks(module: ModuleType) -> None:
    for name in ("_ignore_causal_mask_sdpa", "_ignore_bidirectional_mask_sdpa"):
        if _parameters(module, name)[:1] == ["padding_mask"]:
            setattr(module, name, _without_reading(getattr(module, name)))


def _checking_on_cpu(prepare: Callable[..., None]) -> Callable[..., None]:
    """transformers puts the special tokens on the device, and then reads them twice to check."""

    @functools.wraps(prepare)
    def prepare_special_tokens(self: Any, generation_config: Any, *args: Any, **kwargs: Any) -> Any:
        device = kwargs.get("device")
        if getattr(device, "type", None) != "teletensor":
            return prepare(self, generation_config, *args, **kwargs)
        prepare(self, generation_config, *args, **{**kwargs, "device": torch.device("cpu")})
        for name, value in list(vars(generation_config).items()):
            if name.endswith("_tensor") and isinstance(value, torch.Tensor):
                setattr(generation_config, name, value.to(device))

    return prepare_special_tokens


def _without_unused_prompt(get_processors: Callable[..., Any]) -> Callable[..., Any]:
    """transformers reads the prompt to see if it suits two processors, even if neither is used."""

    @functools.wraps(get_processors)
    def get_logits_processor(self: Any, *args: Any, **kwargs: Any) -> Any:
        config = kwargs.get("generation_config")
        prompt = kwargs.get("encoder_input_ids")
        if (
            isinstance(prompt, torch.Tensor)
            and prompt.device.type == "teletensor"
            and getattr(config, "encoder_repetition_penalty", math.nan) in (None, 1.0)
            and getattr(config, "encoder_no_repeat_ngram_size", math.nan) in (None, 0)
        ):
            kwargs["encoder_input_ids"] = None
        return get_processors(self, *args, **kwargs)

    return get_logits_processor


def _without_reading(can_ignore: Callable[..., bool]) -> Callable[..., bool]:
    """Each forward pass reads its padding mask in the hope of dropping it. To keep it is right."""

    @functools.wraps(can_ignore)
    def can_ignore_mask(padding_mask: torch.Tensor | None, *args: Any, **kwargs: Any) -> bool:
        if (
            padding_mask is not None
            and padding_mask.device.type == "teletensor"
            and not torch.compiler.is_compiling()
            and (_plan.get() is not None or _latency.is_long(padding_mask.device.index))
        ):
            return False
        return can_ignore(padding_mask, *args, **kwargs)

    return can_ignore_mask


def _with_plan(sample: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(sample)

    @functools.wraps(sample)
    def sample_with_plan(*args: Any, **kwargs: Any) -> Any:
        token = _plan.set(_make_plan(signature.bind(*args, **kwargs).arguments))
        try:
            return sample(*args, **kwargs)
        finally:
            _plan.reset(token)

    return sample_with_plan


def _make_plan(arguments: dict[str, Any]) -> Plan | None:
    if arguments["input_ids"].device.type != "teletensor" or arguments.get("synced_gpus"):
        return None
    model = arguments["self"]
    criteria = arguments["stopping_criteria"]
    config = arguments["generation_config"]
    text_config = model.config.get_text_config(decoder=True)
    is_invisible = (
        not config.is_assistant
        and all(_is_among(each, _STATELESS) for each in [*criteria, *arguments["logits_processor"]])
        and not _has_user_hooks(model)
        and _can_embed_padding(config, text_config)
    )
    # A step past the last position fails in some models, and the failure would reach the result.
    positions = getattr(text_config, "max_position_embeddings", None) or math.inf
    lengths = [each.max_length for each in criteria if _is_among(each, {"MaxLengthCriteria"})]
    return Plan(
        horizon=positions if is_invisible else 0,
        max_length=min(lengths, default=math.inf),
        can_stop_early=len(criteria) > len(lengths),
        draws_random_numbers=config.do_sample or model.training,
    )


def _is_among(value: object, class_names: frozenset[str] | set[str]) -> bool:
    """Whether this is exactly one of transformers' classes. A subclass may do anything."""
    return (
        type(value).__module__.startswith("transformers.") and type(value).__name__ in class_names
    )


def _has_user_hooks(model: torch.nn.Module) -> bool:
    everywhere = torch.nn.modules.module
    tables = [everywhere._global_forward_hooks, everywhere._global_forward_pre_hooks]
    for module in model.modules():
        tables += [module._forward_hooks, module._forward_pre_hooks]
    return any(
        not str(getattr(hook, "__module__", "")).startswith("transformers.")
        for table in tables
        for hook in table.values()
    )


def _can_embed_padding(config: Any, text_config: Any) -> bool:
    """Steps past the stop are fed padding, which some configurations put outside the vocabulary."""
    padding = config.eos_token_id if config.pad_token_id is None else config.pad_token_id
    if padding is None:
        return True
    token = int(torch.as_tensor(padding, device="cpu").flatten()[0])
    return 0 <= token < getattr(text_config, "vocab_size", 0)


def _running_ahead(original: Any) -> type:
    """What takes the place of transformers' `DeferredStopCheck`, which other devices still get."""

    class DeferredStopCheck(original):  # type: ignore[misc]
        @staticmethod
        def is_supported(*args: Any, **kwargs: Any) -> bool:
            return _plan.get() is not None or original.is_supported(*args, **kwargs)

        def __new__(
            cls,
            input_ids: torch.Tensor,
            max_length: int | None,
            cache: Any,
            cache_is_returned: bool,
            streamer: Any = None,
        ) -> Any:
            plan = _plan.get()
            if plan is None:
                return super().__new__(cls)
            kept = getattr(cache, "self_attention_cache", cache) if cache_is_returned else None
            if kept is not None and not _is_croppable(kept):
                plan = replace(plan, horizon=0)
            return RunAheadStopCheck(plan, input_ids, kept if plan.horizon else None, streamer)

    return DeferredStopCheck


def _is_croppable(cache: Any) -> bool:
    return _is_among(cache, {"DynamicCache"}) and all(
        _is_among(layer, _CROPPABLE_LAYERS) for layer in cache.layers
    )
