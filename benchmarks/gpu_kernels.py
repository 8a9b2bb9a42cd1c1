"""Times single kernels of the cuda backend, to set beside other ways of writing them.

    python -m benchmarks.gpu_kernels

Each is the best of its tuning candidates, in a CUDA graph of copies that wait for each other and
together read several times the L2 cache. `triton_products.py` times the GEMM's rivals.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import product
from statistics import median

from magnitude import api
from magnitude.kvcache.state import PageStore
from magnitude.testing.cases.case import Data
from magnitude_plugins.backends.cuda.driver import Call, Gpu
from magnitude_plugins.backends.cuda.executor import CudaExecutor, CudaModel
from magnitude_plugins.backends.cuda.layout import packed_bytes
from magnitude_plugins.backends.cuda.library import Library
from magnitude_plugins.backends.cuda.program import CudaPrograms
from magnitude_plugins.backends.cuda.source import Launch
from magnitude_plugins.backends.cuda.weights import Tiles, load_weights
from tests.gpus.graphs import K8V4, matrix

DECODE_SHAPES = (2048, 4096), (12288, 2048), (24576, 4096)
PREFILL_SHAPES = (12288, 4096), (5120, 17408)
PROMPT, DEPTH, LAYERS = 2048, 65536, 10
_BYTES_READ = 400 << 20
_VOCABULARY = 256


class Bench:
    def __init__(self, model: CudaModel, graph: api.Graph) -> None:
        self.model = model
        self.programs = CudaPrograms(graph, model.gpu.chip, K8V4)
        self.executor = CudaExecutor(graph, self.programs, model, {})
        self._state = PageStore(self.executor.pools, 2**40).sequence()

    def step(self, tokens: int) -> None:
        self.executor.run([self._state.extend([i % _VOCABULARY for i in range(tokens)], 1)])

    def candidates(self, rows: int, kind: str) -> list[list[Launch]]:
        """For each choice, the launches of that kind in a step, which is then the current one."""
        self.step(rows)
        program = self.programs.body(rows)
        pairs = zip(program.kernels, program.defaults, strict=True)
        kernels = [kernel for kernel, launch in pairs if launch.source.name == kind]
        space = {**kernels[0].space, **({"resident": (16, 32)} if kind == "gemv" else {})}
        choices = (dict(zip(space, values, strict=True)) for values in product(*space.values()))
        found = [[program.write(kernel, choice) for kernel in kernels] for choice in choices]
        self.model.library.load((each[0].source for each in found), self.model.threads, quiet=True)
        return list({each[0].source: each for each in found}.values())

    def calls(self, rows: int, launches: Sequence[Launch]) -> list[Call]:
        return self.executor.calls(self.programs.body(rows), launches, rows)

    def microseconds(self, calls: Sequence[Call]) -> float:
        gpu = self.model.gpu
        graph = gpu.record(calls)
        seconds = median(gpu.seconds(lambda: gpu.replay(graph)) for _ in range(7))
        gpu.discard(graph)
        return 1e6 * seconds / len(calls)


@contextmanager
def loaded(gpu: Gpu, outputs: Mapping[str, api.Value]) -> Iterator[Bench]:
    graph, library = api.Graph(outputs, 2 * DEPTH), Library(gpu)
    with ExitStack() as resources:
        weights = load_weights(graph, gpu, library, 4, resources)
        bench = Bench(CudaModel(gpu, library, weights, api.usable_cores()), graph)
        resources.enter_context(closing(bench.executor))
        yield bench


def time_matmul(gpu: Gpu, shape: tuple[int, int], counts: Sequence[int]) -> None:
    data = Data(_VOCABULARY)
    weight = matrix(data, "Q4_K", *shape)
    # The scan makes every token need the matmul.
    with loaded(
        gpu, {"out": api.scan("linear", 0.5, api.linear(data.normal(shape[1]), weight))}
    ) as bench:
        original = bench.model.weights[Tiles(weight)]
        size = sum(packed_bytes(weight))
        stride, count = api.round_up(size, 256), max(8, _BYTES_READ // size)
        room = gpu.allocate(count * stride)
        copies = range(room, room + count * stride, stride)
        for copy in copies:
            gpu.copy(copy, original, size)
        for tokens in counts:
            times = []
            for launches in bench.candidates(tokens, "gemm" if tokens == PROMPT else "gemv"):
                ((kernel, source, blocks, words),) = bench.calls(tokens, launches)
                chain = [[copy if word == original else word for word in words] for copy in copies]
                times.append(bench.microseconds([(kernel, source, blocks, own) for own in chain]))
            print(f"Q4_K {shape[0]}x{shape[1]}, {tokens} tokens: {min(times):.1f} us", flush=True)
        gpu.free(room)


def time_attention(gpu: Gpu) -> None:
    data = Data(_VOCABULARY)
    queries, keys, values = data.normal(16 * 256), data.normal(2 * 256), data.normal(2 * 256)
    caches = (api.cache_write(keys, values, api.KVCache(2, 256, 256)) for _ in range(LAYERS))
    with loaded(gpu, {str(i): api.attention(queries, c) for i, c in enumerate(caches)}) as bench:
        for _ in range(DEPTH // PROMPT):
            bench.step(PROMPT)
        best = min(
            bench.microseconds(bench.calls(1, each)) for each in bench.candidates(1, "attend")
        )
        print(f"attention of 16 heads to 2x256, at depth {DEPTH}: {best:.1f} us")


def main() -> None:
    gpu = Gpu()
    print(gpu.name)
    for shape in DECODE_SHAPES:
        time_matmul(gpu, shape, (1, 8))
    for shape in PREFILL_SHAPES:
        time_matmul(gpu, shape, (PROMPT,))
    time_attention(gpu)


if __name__ == "__main__":
    main()
