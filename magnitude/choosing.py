"""Resolves the names in the engine options, and a checkpoint's family, to what plugins provide."""

from collections.abc import Iterable

from magnitude.architecture import Architecture
from magnitude.backend import Device, KVFormat
from magnitude.checkpoint.base import Checkpoint
from magnitude.config import Config
from magnitude.errors import OptionError, UnsupportedError
from magnitude.options import EngineOptions
from magnitude.registry import Registry
from magnitude.report import notice
from magnitude.weights.formats import Recipe


def open_device(registry: Registry, options: EngineOptions) -> tuple[str, Device]:
    """The backend's name, and its device."""
    backends = registry.backends
    if options.backend != "auto":
        if options.backend not in backends:
            raise _unknown("backend", options.backend, backends)
        return options.backend, backends[options.backend].open(options.threads)
    ranked = [
        (b.priority, n) for n, b in backends.items() if b.priority is not None and b.present()
    ]
    refusals: list[str] = []
    for _, name in sorted(ranked, reverse=True):
        try:
            device = backends[name].open(options.threads)
        except UnsupportedError as error:
            refusals.append(f"{name}: {error}")
            continue
        for refusal in refusals:
            notice(f"Not using the backend {refusal}")
        return name, device
    raise UnsupportedError(
        f"no backend can run here ({'; '.join(refusals) or 'none is installed'})"
    )


def kv_format(device: Device, name: str) -> KVFormat:
    """For `auto`, the format that it starts from."""
    formats = {format.name: format for format in device.kv_formats}
    if name != "auto" and name not in formats:
        raise _unknown("kv on this backend", name, formats)
    return formats.get(name, device.kv_formats[0])


def recipe(registry: Registry, name: str) -> Recipe | None:
    recipes = registry.recipes
    if name == "auto":
        return next((recipe for recipe in recipes.values() if recipe.automatic), None)
    if name != "none" and name not in recipes:
        raise _unknown("quantize", name, ["none", *recipes])
    return recipes.get(name)


def architecture(registry: Registry, checkpoint: Checkpoint) -> Architecture:
    known = registry.architectures
    if checkpoint.family not in known:
        raise UnsupportedError(
            f"{checkpoint.name} has the architecture {checkpoint.family[:80]!r}, which no "
            f"installed plugin provides (known: {', '.join(sorted(known))})"
        )
    return known[checkpoint.family]


def adapted(registry: Registry, checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint as architectures see it: one tensor for each weight."""
    known = [method for quantizer in registry.quantizers for method in quantizer.methods]
    config = Config(checkpoint.config)
    for holder in (config, config.section("text_config")):
        method = holder.section("quantization_config").text("quant_method", default="")
        if method and method not in known:
            raise UnsupportedError(
                f"{checkpoint.name} is quantized with {method[:80]!r}, which no installed plugin "
                f"reads (known: {', '.join(known)})"
            )
    for quantizer in reversed(registry.quantizers):
        if quantizer.adapt:
            checkpoint = quantizer.adapt(checkpoint)
    return checkpoint


def _unknown(option: str, value: str, known: Iterable[str]) -> OptionError:
    return OptionError(f"{option} must be one of {', '.join(['auto', *known])}, not {value!r}")
