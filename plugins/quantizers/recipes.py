"""Which format each matrix gets."""

from magnitude.api import Encoder, Recipe

from .encoders import encode_q4_k, encode_q5_0, encode_q6_k, encode_q8_0
from .formats import Q4_K, Q5_0, Q6_K, Q8_0

EIGHT_BITS = Encoder(Q8_0, encode_q8_0)
_Q6_K = Encoder(Q6_K, encode_q6_k)
_Q5_0 = Encoder(Q5_0, encode_q5_0)
_Q4_K = Encoder(Q4_K, encode_q4_k)


def _first_that_fits(columns: int, *encoders: Encoder) -> Encoder | None:
    return next((encoder for encoder in encoders if columns % encoder.format.block == 0), None)


def _eight_bits(columns: int, sensitive: bool) -> Encoder | None:
    return _first_that_fits(columns, EIGHT_BITS)


def _four_bits(columns: int, sensitive: bool) -> Encoder | None:
    if sensitive:
        return _first_that_fits(columns, _Q6_K, EIGHT_BITS)
    return _first_that_fits(columns, _Q4_K, _Q5_0)


RECIPES = (Recipe("q8_0", _eight_bits, automatic=True), Recipe("q4_k", _four_bits))
