"""The C compiler under Wine: linux_zig.py ZIG [options of cc].

zig.exe cannot lock its cache there, so this has Linux's zig compile for Windows. Wine starts a
Linux program but cannot wait for it or read its output, so both come through files.
"""

import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory


def on_linux(word: str | Path) -> str:
    if not (match := re.fullmatch(r"([A-Za-z]:)(\\.*)", str(word))):
        return str(word)
    drive, path = match[1].lower(), match[2].replace("\\", "/")
    return f"{os.environ['WINEPREFIX']}/dosdevices/{drive}{path}"


if __name__ == "__main__":
    zig, *options = sys.argv[1:]
    cache = f"{os.path.dirname(zig)}-cache"
    command = ["env", f"ZIG_GLOBAL_CACHE_DIR={cache}", f"ZIG_LOCAL_CACHE_DIR={cache}", zig, "cc"]
    command += ["-target", "x86_64-windows-gnu", *map(on_linux, options)]
    with TemporaryDirectory(ignore_cleanup_errors=True) as name:
        folder = Path(name)
        script = f"cd {shlex.quote(on_linux(folder))}; {shlex.join(command)} >out 2>err"
        (folder / "run").write_bytes(f"{script}; echo $? >last; mv last status".encode())
        subprocess.run(["start.exe", "/unix", "/bin/sh", on_linux(folder / "run")], check=True)
        while not (folder / "status").exists():
            time.sleep(0.05)
        sys.stdout.buffer.write((folder / "out").read_bytes())
        sys.stderr.buffer.write((folder / "err").read_bytes())
        sys.exit(int((folder / "status").read_text()))
