"""Makes transformers, diffusers and accelerate choose the device, and load onto it."""

import functools
import os
from types import ModuleType
from typing import Any

import torch

from teletensor import _factories, _imports, _module, _safetensors, _transfer

_RNG_FILE = "rng_state_teletensor.pth"


def _is_ours(device: Any) -> bool:
    return device != "disk" and torch.device(device).type == "teletensor"


def _choose_in_training_arguments(module: ModuleType) -> None:
    """TrainingArguments asks accelerate, and then overrules a device that it does not know."""
    setup = vars(module.TrainingArguments)["_setup_devices"]
    original = setup.func

    @functools.wraps(original)
    def setup_devices(self: Any) -> Any:
        device = original(self)
        if self.use_cpu or self.distributed_state is None:
            return device
        device = _factories.translate(self.distributed_state.device)
        # More would mean DataParallel.
        self._n_gpu = int(device.type != "cpu")
        return device

    setup.func = setup_devices
    vars(module)["is_torch_bf16_gpu_available"] = lambda: True


def _checkpoint_random_state(module: ModuleType) -> None:
    """Trainer saves only the generators of devices that it knows: dropout would not resume."""
    trainer = module.Trainer
    save, load = trainer._save_rng_state, trainer._load_rng_state

    @functools.wraps(save)
    def save_rng_state(self: Any, output_dir: str) -> None:
        save(self, output_dir)
        if _is_ours(self.args.device):
            state = _module.get_rng_state(self.args.device)
            torch.save(state, os.path.join(output_dir, _RNG_FILE))

    @functools.wraps(load)
    def load_rng_state(self: Any, checkpoint: str | None) -> None:
        load(self, checkpoint)
        if checkpoint is None or not _is_ours(self.args.device):
            return
        path = os.path.join(checkpoint, _RNG_FILE)
        if os.path.isfile(path):
            _module.set_rng_state(torch.load(path, weights_only=True), self.args.device)

    trainer._save_rng_state, trainer._load_rng_state = save_rng_state, load_rng_state


def _choose_in_pipelines(module: ModuleType) -> None:
    original = module.Pipeline.__init__

    @functools.wraps(original)
    def init(self: Any, model: Any, *args: Any, device: Any = None, **kwargs: Any) -> None:
        placement = getattr(model, "hf_device_map", None)
        if placement is None:
            if device is None:
                device = model.device if _is_ours(model.device) else 0
            if isinstance(device, int) and device >= 0:
                device = torch.device("teletensor", device)
        original(self, model, *args, device=_factories.translate(device), **kwargs)
        if placement is not None and isinstance(first := next(iter(placement.values())), int):
            self.device = torch.device("teletensor", first)

    module.Pipeline.__init__ = init


def _load_through_weight_store(model_class: Any) -> None:
    original = model_class.from_pretrained.__func__

    @functools.wraps(original)
    def from_pretrained(cls: type, *args: Any, **kwargs: Any) -> Any:
        placement = kwargs.get("device_map")
        if isinstance(placement, dict):
            kwargs["device_map"] = {
                name: _factories.translate(device) for name, device in placement.items()
            }
        elif placement is not None:
            kwargs["device_map"] = _factories.translate(placement)
        with _transfer.loading_weights(include_threads=True):
            return original(cls, *args, **kwargs)

    model_class.from_pretrained = classmethod(from_pretrained)


def _load_transformers_models(module: ModuleType) -> None:
    _load_through_weight_store(module.PreTrainedModel)
    warm_up = module.caching_allocator_warmup

    # It would make one storage of the whole model's size, for a cache that we do not have.
    @functools.wraps(warm_up)
    def warm_up_others(model: Any, placement: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        others = {name: device for name, device in placement.items() if not _is_ours(device)}
        warm_up(model, others, *args, **kwargs)

    vars(module)["caching_allocator_warmup"] = warm_up_others


def _load_diffusers_models(module: ModuleType) -> None:
    _load_through_weight_store(module.ModelMixin)


def _place_diffusers_pipelines(module: ModuleType) -> None:
    """The module lists the `device_map`s that it takes when it is imported."""
    names = [name for name in ("teletensor", "cuda") if _is_ours(_factories.translate(name))]
    module.SUPPORTED_DEVICE_MAP[:] = dict.fromkeys([*module.SUPPORTED_DEVICE_MAP, *names])


def _keep_torch_layers(module: ModuleType) -> None:
    """With `kernels` installed, `from_pretrained` asks the hub for code for the model's device."""
    original = getattr(module, "_kernels_kernelize", None)
    if original is None:
        return

    def kernelize(model: Any, *, device: Any = None, **options: Any) -> Any:
        return model if device == "teletensor" else original(model, device=device, **options)

    vars(module)["_kernels_kernelize"] = kernelize


def install() -> None:
    _safetensors.install()
    _imports.when_imported("transformers.training_args", _choose_in_training_arguments)
    _imports.when_imported("transformers.trainer", _checkpoint_random_state)
    _imports.when_imported("transformers.pipelines.base", _choose_in_pipelines)
    _imports.when_imported("transformers.modeling_utils", _load_transformers_models)
    _imports.when_imported("transformers.integrations.hub_kernels", _keep_torch_layers)
    _imports.when_imported("diffusers.models.modeling_utils", _load_diffusers_models)
    _imports.when_imported("diffusers.pipelines.pipeline_utils", _place_diffusers_pipelines)
