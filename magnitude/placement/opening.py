"""Opens the device or devices that the options name."""

from magnitude import choosing
from magnitude.errors import OptionError
from magnitude.options import MACHINES, EngineOptions
from magnitude.placement.one import OneDevice
from magnitude.placement.site import Site
from magnitude.registry import Registry


def open_site(registry: Registry, options: EngineOptions) -> Site:
    if options.devices == "auto":
        name, device = choosing.open_device(registry, options)
        return OneDevice(registry.backends[name], device, options)

    from magnitude.placement.members import open_members, open_numbered, parse_devices
    from magnitude.placement.several import SeveralDevices

    if options.devices == MACHINES:
        from magnitude.placement.machines.remote import open_machines

        return open_machines(registry, options)
    if options.backend != "auto":
        raise OptionError("devices names the backends, so leave out backend")
    first, *others = named = parse_devices(options.devices)
    if not others and first.layers is None and first.memory is None:
        backend = choosing.named_backend(registry, first.backend)
        device = open_numbered(backend, first.index, options.threads)
        return OneDevice(backend, device, options, first.index)
    backends = dict.fromkeys(each.backend for each in named)
    return SeveralDevices("+".join(backends), open_members(registry, options))
