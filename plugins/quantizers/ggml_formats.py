"""GGML's weight formats (Q4_K, Q8_0 and so on) as data: where each keeps its bits. To add one,
describe it here and list it in `FORMATS`."""

from magnitude.api import BlockFormat, Factor, Field, FloatFormat, Format, Run


def _planes(
    byte: int, length: int, width: int, *, first: int = 0, into: int = 0
) -> tuple[Run, ...]:
    """`length` bytes whose lowest `width` bits hold `length` elements, the next bits the next."""
    return tuple(
        Run(first + plane * length, length, byte, plane * width, width, into)
        for plane in range(8 // width)
    )


def stripes(
    byte: int, length: int, width: int, *, into: int = 0, elements: int = 256
) -> tuple[Run, ...]:
    """Consecutive `_planes`, until they cover a block."""
    covered = length * 8 // width
    return tuple(
        run
        for stripe in range(elements // covered)
        for run in _planes(byte + stripe * length, length, width, first=stripe * covered, into=into)
    )


def packed(byte: int, count: int, width: int, *, first: int = 0, into: int = 0) -> tuple[Run, ...]:
    """`count` numbers end to end, lowest bits first. One may straddle two bytes."""
    runs = []
    for index in range(count):
        offset, shift = divmod(index * width, 8)
        low = min(width, 8 - shift)
        runs.append(Run(first + index, 1, byte + offset, shift, low, into))
        if low < width:
            runs.append(Run(first + index, 1, byte + offset + 1, 0, width - low, into + low))
    return tuple(runs)


def _five_bits(byte: int) -> tuple[Run, ...]:
    """A 32-bit word of fifth bits, then 16 bytes of nibbles."""
    return _planes(byte + 4, 16, 4) + packed(byte, 32, 1, into=4)


def _signed_bytes(byte: int, count: int) -> Field:
    return Field((Run(0, count, byte, 0, 8),), zero=128, flip=128)


def _six_bits(byte: int, nibble: int) -> Field:
    """Four whole numbers at `byte`. Four more are a nibble each, topped by those bytes' rest."""
    return Field((Run(0, 4, byte, 0, 6), Run(4, 4, 12, 4 * nibble, 4), Run(4, 4, byte, 6, 2, 4)))


E2M1_DOUBLED = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
"""Every 4-bit float is a whole number of halves."""
_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_K_SCALE = Factor(0, groups=_six_bits(4, nibble=0))
_K_MINIMUM = Factor(2, groups=_six_bits(8, nibble=1), sign=-1)

Q8_0 = BlockFormat("Q8_0", 34, _signed_bytes(2, 32), Factor(0))
Q4_0 = BlockFormat("Q4_0", 18, Field(_planes(2, 16, 4), zero=8), Factor(0))
Q4_1 = BlockFormat("Q4_1", 20, Field(_planes(4, 16, 4)), Factor(0), Factor(2))
Q5_0 = BlockFormat("Q5_0", 22, Field(_five_bits(2), zero=16), Factor(0))
Q5_1 = BlockFormat("Q5_1", 24, Field(_five_bits(4)), Factor(0), Factor(2))
Q4_K = BlockFormat("Q4_K", 144, Field(stripes(16, 32, 4)), _K_SCALE, _K_MINIMUM)
Q5_K = BlockFormat(
    "Q5_K", 176, Field(stripes(48, 32, 4) + stripes(16, 32, 1, into=4)), _K_SCALE, _K_MINIMUM
)
Q6_K = BlockFormat(
    "Q6_K",
    210,
    Field(stripes(0, 64, 4) + stripes(128, 32, 2, into=4), zero=32),
    Factor(208, groups=_signed_bytes(192, 16)),
)
Q2_K = BlockFormat(
    "Q2_K",
    84,
    Field(stripes(16, 32, 2)),
    Factor(80, groups=Field((Run(0, 16, 0, 0, 4),))),
    Factor(82, groups=Field((Run(0, 16, 0, 4, 4),)), sign=-1),
)
Q3_K = BlockFormat(
    "Q3_K",
    110,
    Field(stripes(32, 32, 2) + stripes(0, 32, 1, into=2), zero=4),
    Factor(108, groups=Field(_planes(96, 8, 4) + _planes(104, 4, 2, into=4), zero=32)),
)
IQ4_NL = BlockFormat("IQ4_NL", 18, Field(_planes(2, 16, 4), table=_NONLINEAR), Factor(0))
IQ4_XS = BlockFormat(
    "IQ4_XS",
    136,
    Field(stripes(8, 16, 4), table=_NONLINEAR),
    Factor(0, groups=Field(packed(4, 8, 4) + packed(2, 8, 2, into=4), zero=32)),
)
MXFP4 = BlockFormat(
    "MXFP4", 17, Field(_planes(1, 16, 4), table=E2M1_DOUBLED), Factor(0, "e8m0", exponent=-1)
)
TQ2_0 = BlockFormat("TQ2_0", 66, Field(stripes(0, 32, 2), zero=1), Factor(64))
Q2_0 = BlockFormat("Q2_0", 18, Field(packed(2, 64, 2), zero=1), Factor(0))
Q1_0 = BlockFormat("Q1_0", 18, Field(packed(2, 128, 1), table=(-1, 1)), Factor(0))

FLOATS = {
    "F32": FloatFormat("F32", "f32"),
    "F16": FloatFormat("F16", "f16"),
    "BF16": FloatFormat("BF16", "bf16"),
}
FORMATS: tuple[Format, ...] = (
    *FLOATS.values(),
    Q8_0,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q4_K,
    Q5_K,
    Q6_K,
    Q2_K,
    Q3_K,
    IQ4_NL,
    IQ4_XS,
    MXFP4,
    TQ2_0,
    Q2_0,
    Q1_0,
)
