"""Where each format keeps its bits."""

from magnitude.api import BlockFormat, Factor, Field, FloatFormat, Format, Run


def _planes(
    byte: int, length: int, width: int, *, first: int = 0, into: int = 0
) -> tuple[Run, ...]:
    """`length` bytes whose lowest `width` bits hold `length` elements, the next bits the next."""
    return tuple(
        Run(first + plane * length, length, byte, plane * width, width, into)
        for plane in range(8 // width)
    )


def _stripes(
    byte: int, length: int, width: int, *, into: int = 0, elements: int = 256
) -> tuple[Run, ...]:
    """Consecutive `_planes`, until they cover a block."""
    covered = length * 8 // width
    return tuple(
        run
        for stripe in range(elements // covered)
        for run in _planes(byte + stripe * length, length, width, first=stripe * covered, into=into)
    )


def _five_bits(byte: int) -> tuple[Run, ...]:
    """A 32-bit word of fifth bits, then 16 bytes of nibbles."""
    return _planes(byte + 4, 16, 4) + _stripes(byte, 1, 1, into=4, elements=32)


def _signed_bytes(byte: int, count: int) -> Field:
    return Field((Run(0, count, byte, 0, 8),), zero=128, flip=128)


def _six_bits(byte: int, nibble: int) -> Field:
    """Four whole numbers at `byte`. Four more are a nibble each, topped by those bytes' rest."""
    return Field((Run(0, 4, byte, 0, 6), Run(4, 4, 12, 4 * nibble, 4), Run(4, 4, byte, 6, 2, 4)))


_K_SCALE = Factor(0, groups=_six_bits(4, nibble=0))
_K_MINIMUM = Factor(2, groups=_six_bits(8, nibble=1), sign=-1)

Q8_0 = BlockFormat("Q8_0", 34, _signed_bytes(2, 32), Factor(0))
Q4_0 = BlockFormat("Q4_0", 18, Field(_planes(2, 16, 4), zero=8), Factor(0))
Q4_1 = BlockFormat("Q4_1", 20, Field(_planes(4, 16, 4)), Factor(0), Factor(2))
Q5_0 = BlockFormat("Q5_0", 22, Field(_five_bits(2), zero=16), Factor(0))
Q5_1 = BlockFormat("Q5_1", 24, Field(_five_bits(4)), Factor(0), Factor(2))
Q4_K = BlockFormat("Q4_K", 144, Field(_stripes(16, 32, 4)), _K_SCALE, _K_MINIMUM)
Q5_K = BlockFormat(
    "Q5_K", 176, Field(_stripes(48, 32, 4) + _stripes(16, 32, 1, into=4)), _K_SCALE, _K_MINIMUM
)
Q6_K = BlockFormat(
    "Q6_K",
    210,
    Field(_stripes(0, 64, 4) + _stripes(128, 32, 2, into=4), zero=32),
    Factor(208, groups=_signed_bytes(192, 16)),
)

FORMATS: tuple[Format, ...] = (
    FloatFormat("F32", "f32"),
    FloatFormat("F16", "f16"),
    FloatFormat("BF16", "bf16"),
    Q8_0,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q4_K,
    Q5_K,
    Q6_K,
)
