// How a matrix is packed.
//
// A *strip* is LANES consecutive rows, and each 32-bit lane of a vector belongs to one of them, so
// a product needs no sums across lanes and one multiplication applies LANES scales. A strip is a
// row of *tiles*, each BLOCK columns wide. Matrices are padded with zeros to whole tiles.
//
// Floats (FLOAT_KIND is defined): a tile is [BLOCK columns][LANES].
//
// Integer codes: a tile holds exactly the bits of the file's blocks, in this order.
//   1. The block's scale, then its minimum, if any: LANES floats each.
//   2. Words of group factors: a lane's GROUPS scale factors of SCALE_BITS, then as many minimum
//      factors of MINIMUM_BITS, packed end to end.
//   3. For each *chunk* of 32 columns, BITS vectors of codes. A chunk is read in 8 steps, each
//      giving 4 columns of every row. Codes are split into planes of 8, 4, 2 and 1 bits, low bits
//      first. A plane of w bits fills w vectors: step s is at bit (s * w) % 8 of every byte of
//      vector s * w / 8.
//
//   value = scale * (scale factor - SCALE_ZERO) * (code - CODE_ZERO)
//         + MINIMUM_SIGN * minimum * (minimum factor - MINIMUM_ZERO)
//
// Parameters: FLOAT_KIND; or BLOCK, GROUP (16, or a multiple of 32), BITS, FILE_CODE_ZERO,
// SCALE_KIND, SCALE_BITS, SCALE_ZERO, SCALE_SIGN, and the same four for MINIMUM (sign 0 if none).
#pragma once
#include "vector.h"

#define CHUNK 32

#ifdef FLOAT_KIND
#define BLOCK CHUNK
typedef struct { uint8_t columns[BLOCK][LANES * FLOAT_BYTES(FLOAT_KIND)]; } Tile;

#else
#define GROUPS (BLOCK / GROUP)
#define FACTOR_WORDS CEIL_DIV(GROUPS * (SCALE_BITS + MINIMUM_BITS), 32)
#define STEPS (CHUNK / 4)
// Whole bytes are stored signed where the instruction set multiplies signed bytes.
#define CODE_FLIP (BITS == 8 ? 128 - BYTE_ZERO : 0)
#define CODE_ZERO (FILE_CODE_ZERO - CODE_FLIP)

typedef uint8_t Words[4 * LANES];
typedef struct {
  uint8_t scale[LANES * FLOAT_BYTES(SCALE_KIND)];
  uint8_t minimum[MINIMUM_SIGN ? LANES * FLOAT_BYTES(MINIMUM_KIND) : 0];
  Words factors[FACTOR_WORDS];
  Words codes[BLOCK / CHUNK][BITS];
} Tile;

// The planes above one of `width` bits hold the low bits of the code, and come before it.
#define BITS_BELOW_PLANE(width) (BITS & ~(2 * (width) - 1))
#define EVERY_BYTE(width) (0x01010101u * ((1u << (width)) - 1))

INLINE vu step_codes(const Words *chunk, int step) {
  vu codes = {0};
  UNROLL for (int width = 8; width; width /= 2) {
    if (!(BITS & width)) continue;
    const int to = BITS_BELOW_PLANE(width), from = step * width % 8;
    const vu plane = load_bits(chunk[to + step * width / 8]);
    codes |= (from > to ? plane >> (from - to) : plane << (to - from)) & EVERY_BYTE(width) << to;
  }
  return codes;
}

INLINE vf group_factor(const Tile *tile, int first_bit, int bits, int zero) {
  if (!bits) return splat(1);
  const int word = first_bit / 32, shift = first_bit % 32;
  vu field = load_bits(tile->factors[word]) >> shift;
  if (shift + bits > 32) field |= load_bits(tile->factors[word + 1]) << (32 - shift);
  return to_floats((vi)(field & ((1u << bits) - 1)) - zero);
}

INLINE vf group_scale(const Tile *tile, int group) {
  const vf scale = SCALE_SIGN * load_floats(tile->scale, SCALE_KIND);
  return scale * group_factor(tile, group * SCALE_BITS, SCALE_BITS, SCALE_ZERO);
}

INLINE vf group_minimum(const Tile *tile, int group) {
  if (!MINIMUM_SIGN) return splat(0);
  const vf minimum = MINIMUM_SIGN * load_floats(tile->minimum, MINIMUM_KIND);
  return minimum * group_factor(tile, GROUPS * SCALE_BITS + group * MINIMUM_BITS, MINIMUM_BITS, MINIMUM_ZERO);
}
#endif
