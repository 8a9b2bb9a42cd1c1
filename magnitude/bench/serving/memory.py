"""The memory of a server on this computer, seen from outside."""

import ipaddress
import shutil
import subprocess
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import psutil

_POLL_SECONDS = 0.5


def listening_process(url: str) -> psutil.Process | None:
    """None for another computer's server, or where the system does not say."""
    address = urlsplit(url)
    with suppress(ValueError, psutil.Error):
        if (
            address.hostname == "localhost"
            or ipaddress.ip_address(address.hostname or "").is_loopback
        ):
            for each in psutil.net_connections("tcp"):
                if (
                    each.status == psutil.CONN_LISTEN
                    and each.laddr[1:] == (address.port,)
                    and each.pid
                ):
                    return psutil.Process(each.pid)
    return None


def held_bytes(process: psutil.Process) -> int | None:
    """DeviceWeights, and on NVIDIA GPUs, with its child processes'."""
    try:
        family = [process, *process.children(recursive=True)]
        resident: int = sum(member.memory_info().rss for member in family)
    except psutil.Error:
        return None
    return resident + _gpu_bytes({member.pid for member in family})


def _gpu_bytes(pids: Collection[int]) -> int:
    if not (program := shutil.which("nvidia-smi")):
        return 0
    query = [program, "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    rows = subprocess.run(query, capture_output=True, text=True).stdout.splitlines()
    cells = ([cell.strip() for cell in row.partition(",")[::2]] for row in rows)
    return sum(int(mib) << 20 for pid, mib in cells if (pid + mib).isdecimal() and int(pid) in pids)


@contextmanager
def watching(process: psutil.Process | None) -> Iterator[list[int]]:
    """Fills the list with readings, from just before the block to just after it."""
    readings: list[int] = []
    done = threading.Event()

    def read() -> None:
        if process and (size := held_bytes(process)):
            readings.append(size)

    def poll() -> None:
        while not done.wait(_POLL_SECONDS):
            read()

    read()
    (thread := threading.Thread(target=poll, daemon=True)).start()
    try:
        yield readings
    finally:
        done.set()
        thread.join()
    read()
