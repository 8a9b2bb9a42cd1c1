"""Opens the device or devices that the options name."""

from magnitude.errors import OptionError
from magnitude.interfaces.registry import Registry
from magnitude.loader import selection
from magnitude.loader.options import TORCHRUN, EngineOptions
from magnitude.loader.placement.one import OneDevice
from magnitude.loader.placement.site import Site


def open_site(registry: Registry, options: EngineOptions) -> Site:
    if options.devices == "auto":
        name, device = selection.open_device(registry, options)
        return OneDevice(registry.backends[name], device, options)

    from magnitude.loader.placement.members import open_members, open_numbered, parse_devices
    from magnitude.loader.placement.several import SeveralDevices

    if options.devices == TORCHRUN:
        from magnitude.loader.placement.distributed.remote import open_machines

        return open_machines(registry, options)
    if options.backend != "auto":
        raise OptionError("devices names the backends, so leave out backend")
    first, *others = named = parse_devices(options.devices)
    if not others and first.layers is None and first.memory is None:
        backend = selection.named_backend(registry, first.backend)
        device = open_numbered(backend, first.index, options.threads)
        return OneDevice(backend, device, options, first.index)
    backends = dict.fromkeys(each.backend for each in named)
    return SeveralDevices("+".join(backends), open_members(registry, options))
