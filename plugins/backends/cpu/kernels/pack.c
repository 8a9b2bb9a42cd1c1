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

INLINE void pack_tile(Tile *tile, const uint8_t *block, int64_t row_bytes, int lanes, int64_t columns) {
  const int size = FLOAT_BYTES(FLOAT_KIND);
  for (int lane = 0; lane < lanes; lane++, block += row_bytes)
    for (int c = 0; c < MIN(BLOCK, columns); c++) memcpy(&tile->columns[c][lane * size], block + c * size, size);
}

#else
// A block of each row is first dealt into that row's lane of `file`; the rest treats all rows at once.
#define FILE_WORDS (CEIL_DIV(FILE_BLOCK_BYTES, 4) + 1)

INLINE vu four_bytes(const vu *file, int byte) {
  const int shift = byte % 4 * 8;
  return shift ? file[byte / 4] >> shift | file[byte / 4 + 1] << (32 - shift) : file[byte / 4];
}

// A field has a byte for each element, so four to a word.
INLINE void add_run(vu *field, const vu *file, int first, int count, int byte, int shift, int width, int into) {
  UNROLL for (int word = first / 4; word < CEIL_DIV(first + count, 4); word++) {
    const int from = MAX(first, 4 * word), to = MIN(first + count, 4 * word + 4);
    const uint32_t mask = EVERY_BYTE(width) >> 8 * (4 - (to - from));
    field[word] |= (four_bytes(file, byte + from - first) >> shift & mask) << (into + from % 4 * 8);
  }
}
#define ROW(...) add_run(field, file, __VA_ARGS__);

INLINE void append_factors(vu *words, int first_bit, const vu *field, int bits, uint32_t flip) {
  UNROLL for (int g = 0; g < GROUPS; g++) {
    const int bit = first_bit + g * bits;
    const vu value = (field[g / 4] >> g % 4 * 8 & 255) ^ flip;
    words[bit / 32] |= value << bit % 32;
    if (bit % 32 + bits > 32) words[bit / 32 + 1] |= value >> (32 - bit % 32);
  }
}

INLINE void pack_factors(Tile *tile, const vu *file) {
  vu words[FACTOR_WORDS + 1] = {{0}};
  if (SCALE_BITS) {
    vu field[CEIL_DIV(GROUPS, 4)] = {{0}};
    SCALE_RUNS
    append_factors(words, 0, field, SCALE_BITS, SCALE_FLIP_IN_FILE);
  }
  if (MINIMUM_BITS) {
    vu field[CEIL_DIV(GROUPS, 4)] = {{0}};
    MINIMUM_RUNS
    append_factors(words, GROUPS * SCALE_BITS, field, MINIMUM_BITS, MINIMUM_FLIP_IN_FILE);
  }
  memcpy(tile->factors, words, sizeof tile->factors);
}

INLINE void pack_codes(Tile *tile, const vu *file) {
  vu field[BLOCK / 4] = {{0}};
  CODE_RUNS
  UNROLL for (int chunk = 0; chunk < BLOCK / CHUNK; chunk++) {
    vu words[BITS] = {{0}};
    UNROLL for (int step = 0; step < STEPS; step++) {
      const vu codes = field[chunk * STEPS + step] ^ 0x01010101u * (CODE_FLIP_IN_FILE ^ CODE_FLIP);
      UNROLL for (int width = 8; width; width /= 2) {
        const int below = BITS_BELOW_PLANE(width);
        if (BITS & width) words[below + step * width / 8] |= (codes >> below & EVERY_BYTE(width)) << step * width % 8;
      }
    }
    memcpy(tile->codes[chunk], words, sizeof words);
  }
}

// The low bytes of each lane, `size` in all.
INLINE void store_narrowed(void *p, vu v, size_t size) {
  const vh halves = __builtin_convertvector(v, vh);
  const vb bytes = __builtin_convertvector(v, vb);
  memcpy(p, size == sizeof v ? (const void *)&v : size == sizeof halves ? (const void *)&halves : &bytes, size);
}

INLINE void pack_tile(Tile *tile, const uint8_t *block, int64_t row_bytes, int lanes, int64_t columns) {
  union { uint32_t lanes[FILE_WORDS][LANES]; vu words[FILE_WORDS]; } file;
  if (lanes < LANES) memset(&file, 0, sizeof file);
  else file.words[FILE_WORDS - 1] = (vu){0};
  NO_UNROLL for (int lane = 0; lane < lanes; lane++, block += row_bytes)
    _Pragma("GCC unroll 128") for (int at = 0; at < FILE_BLOCK_BYTES; at += 4) {
      uint32_t word = 0;
      memcpy(&word, block + at, MIN(4, FILE_BLOCK_BYTES - at));
      file.lanes[at / 4][lane] = word;
    }
  store_narrowed(tile->scale, four_bytes(file.words, SCALE_BYTE), sizeof tile->scale);
  store_narrowed(tile->minimum, four_bytes(file.words, MINIMUM_BYTE), sizeof tile->minimum);
  pack_factors(tile, file.words);
  pack_codes(tile, file.words);
}
#endif

// `tiles` must be zeroed, and start a strip.
EXPORT void pack(Tile *tiles, const uint8_t *rows, int64_t row_count, int64_t row_bytes, int64_t columns) {
  const int64_t across = CEIL_DIV(columns, BLOCK);
  for (int64_t first = 0; first < row_count; first += LANES)
    for (int64_t b = 0; b < across; b++)
      pack_tile(tiles++, rows + first * row_bytes + b * FILE_BLOCK_BYTES, row_bytes, MIN(LANES, row_count - first), columns - b * BLOCK);
}
