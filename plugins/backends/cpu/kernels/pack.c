// Repacks rows from a file's format into tiles (tile.h), without changing a value.
//
// Parameters: those of tile.h, and for integer codes where the file keeps each part of a block:
// FILE_BLOCK_BYTES, SCALE_BYTE, MINIMUM_BYTE, and for each of CODE, SCALE and MINIMUM a _FLIP_IN_FILE
// mask and a _RUNS list of ROW(first, count, byte, shift, width, into).
#include "kernel.h"
#include "tile.h"

EXPORT int64_t tile_bytes(void) { return sizeof(Tile); }

#ifdef FLOAT_KIND
#define FILE_BLOCK_BYTES (BLOCK * FLOAT_BYTES(FLOAT_KIND))

INLINE void pack_block(Tile *tile, int lane, const uint8_t *block, int64_t columns) {
  const int size = FLOAT_BYTES(FLOAT_KIND);
  for (int c = 0; c < MIN(BLOCK, columns); c++) memcpy(&tile->columns[c][lane * size], block + c * size, size);
}

#else
#define ROW(first, count, byte, shift, width, into) \
  for (int i = 0; i < count; i++) field[first + i] |= (block[byte + i] >> shift & ((1 << width) - 1)) << into;

INLINE void append_bits(uint32_t *words, int first_bit, int bits, uint32_t value) {
  words[first_bit / 32] |= value << first_bit % 32;
  if (first_bit % 32 + bits > 32) words[first_bit / 32 + 1] |= value >> (32 - first_bit % 32);
}

INLINE void pack_factors(Tile *restrict tile, int lane, const uint8_t *restrict block) {
  uint32_t words[FACTOR_WORDS + 1] = {0};
  if (SCALE_BITS) {
    uint8_t field[GROUPS] = {0};
    SCALE_RUNS
    UNROLL for (int g = 0; g < GROUPS; g++) append_bits(words, g * SCALE_BITS, SCALE_BITS, field[g] ^ SCALE_FLIP_IN_FILE);
  }
  if (MINIMUM_BITS) {
    uint8_t field[GROUPS] = {0};
    MINIMUM_RUNS
    UNROLL for (int g = 0; g < GROUPS; g++)
      append_bits(words, GROUPS * SCALE_BITS + g * MINIMUM_BITS, MINIMUM_BITS, field[g] ^ MINIMUM_FLIP_IN_FILE);
  }
  for (int w = 0; w < FACTOR_WORDS; w++) memcpy(&tile->factors[w][4 * lane], &words[w], 4);
}

INLINE void pack_codes(Tile *restrict tile, int lane, const uint8_t *restrict block) {
  uint8_t field[BLOCK] = {0};
  CODE_RUNS
  for (int chunk = 0; chunk < BLOCK / CHUNK; chunk++) {
    uint32_t steps[STEPS], words[BITS] = {0};
    memcpy(steps, field + chunk * CHUNK, sizeof steps);
    UNROLL for (int step = 0; step < STEPS; step++) {
      const uint32_t codes = steps[step] ^ 0x01010101u * (CODE_FLIP_IN_FILE ^ CODE_FLIP);
      UNROLL for (int width = 8; width; width /= 2) {
        const int below = BITS_BELOW_PLANE(width);
        if (BITS & width) words[below + step * width / 8] |= (codes >> below & EVERY_BYTE(width)) << step * width % 8;
      }
    }
    UNROLL for (int w = 0; w < BITS; w++) memcpy(&tile->codes[chunk][w][4 * lane], &words[w], 4);
  }
}

INLINE void pack_block(Tile *tile, int lane, const uint8_t *block, int64_t columns) {
  const int scale_size = sizeof tile->scale / LANES, minimum_size = sizeof tile->minimum / LANES;
  memcpy(tile->scale + lane * scale_size, block + SCALE_BYTE, scale_size);
  memcpy(tile->minimum + lane * minimum_size, block + MINIMUM_BYTE, minimum_size);
  pack_factors(tile, lane, block);
  pack_codes(tile, lane, block);
}
#endif

// `tiles` must be zeroed, and start a strip.
EXPORT void pack(Tile *tiles, const uint8_t *rows, int64_t row_count, int64_t row_bytes, int64_t columns) {
  const int64_t across = CEIL_DIV(columns, BLOCK);
  for (int64_t first = 0; first < row_count; first += LANES)
    for (int64_t b = 0; b < across; b++, tiles++)
      for (int lane = 0; lane < MIN(LANES, row_count - first); lane++)
        pack_block(tiles, lane, rows + (first + lane) * row_bytes + b * FILE_BLOCK_BYTES, columns - b * BLOCK);
}
