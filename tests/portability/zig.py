"""The compiler in the ziglang package, as a cross-compiler."""

import shutil
from pathlib import Path

import ziglang


def zig_cc(target, processor):
    zig = shutil.which("zig", path=Path(ziglang.__file__).parent)
    return [zig, "cc", "-target", target, f"-mcpu={processor}"]
