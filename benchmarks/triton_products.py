"""Times the prefill products of `gpu_kernels.py` in the ways that torch and Triton offer.

    python benchmarks/triton_products.py

The weights are 4-bit codes with a 16-bit scale and minimum for each 32, which are a little easier
to unpack than Q4_K's. Needs torch and Triton for CUDA, which Magnitude itself does not.
"""

from functools import partial

import torch
import triton
import triton.language as tl

SHAPES = (12288, 4096), (5120, 17408)
TOKENS = 2048
TILINGS = [(128, 128, 4), (128, 128, 8), (256, 128, 8), (128, 256, 8), (256, 64, 4)]


@triton.jit
def unpacked(codes, scales, minima, rows, first, K: tl.constexpr):
    """Columns `first` to `first + 64` of these rows. A byte holds columns i and i + 32."""
    packed = tl.load(codes + rows[:, None] * (K // 2) + first // 2 + tl.arange(0, 32)[None, :])
    group = rows[:, None] * (K // 32) + first // 32
    low = ((packed & 15).to(tl.int16) | 0x6400).to(tl.float16, bitcast=True) - 1024
    high = ((packed >> 4).to(tl.int16) | 0x6400).to(tl.float16, bitcast=True) - 1024
    low = low * tl.load(scales + group) + tl.load(minima + group)
    high = high * tl.load(scales + group + 1) + tl.load(minima + group + 1)
    return low.to(tl.float16), high.to(tl.float16)


@triton.jit
def unpack(codes, scales, minima, out, K: tl.constexpr, N: tl.constexpr):
    rows, first = tl.program_id(1) * N + tl.arange(0, N), tl.program_id(0) * 64
    low, high = unpacked(codes, scales, minima, rows, first, K)
    places = out + rows[:, None] * K + first + tl.arange(0, 32)[None, :]
    tl.store(places, low)
    tl.store(places + 32, high)


@triton.jit
def multiply(codes, scales, minima, x, out, R: tl.constexpr, K: tl.constexpr,
             M: tl.constexpr, N: tl.constexpr):  # fmt: skip
    tokens, rows = tl.program_id(0) * M + tl.arange(0, M), tl.program_id(1) * N + tl.arange(0, N)
    total = tl.zeros((N, M), tl.float32)
    for first in range(0, K, 64):
        low, high = unpacked(codes, scales, minima, rows, first, K)
        inputs = x + tokens[None, :] * K + first + tl.arange(0, 32)[:, None]
        total = tl.dot(high, tl.load(inputs + 32), tl.dot(low, tl.load(inputs), total))
    tl.store(out + tokens[None, :] * R + rows[:, None], total)


def microseconds(work) -> float:
    return 1e3 * triton.testing.do_bench_cudagraph(work, return_mode="median")


def measure(rows: int, columns: int) -> None:
    codes = torch.randint(0, 256, (rows, columns // 2), dtype=torch.uint8)
    scales = (torch.rand(rows, columns // 32) / 200).half()
    packed = codes, scales, -7.5 * scales
    x, out = torch.randn(TOKENS, columns).half(), torch.empty(TOKENS, rows)
    weights = torch.empty(rows, columns, dtype=torch.float16)

    def through_cublas() -> torch.Tensor:
        unpack[columns // 64, rows // 64](*packed, weights, columns, 64)
        return torch.mm(x, weights.T, out_dtype=torch.float32)

    expected, times = through_cublas(), []
    for m, n, warps in TILINGS:
        kernel = multiply[TOKENS // m, rows // n]
        work = partial(kernel, *packed, x, out, rows, columns, m, n, num_warps=warps, num_stages=4)
        times.append(microseconds(work))
        assert (out - expected).norm() < 1e-3 * expected.norm()
    print(
        f"{rows}x{columns}, {TOKENS} tokens: Triton {min(times):.0f} us, "
        f"unpacking and then cuBLAS {microseconds(through_cublas):.0f} us"
    )


if __name__ == "__main__":
    torch.set_default_device("cuda")
    for shape in SHAPES:
        measure(*shape)
