// Repacks rows from a file's format into tiles.
//
// Parameters: those of pack.h.
#include "kernel.h"
#include "pack.h"

EXPORT int64_t tile_bytes(void) { return sizeof(Tile); }

// `tiles` must start a strip.
EXPORT void pack(Tile *tiles, const uint8_t *rows, int64_t row_count, int64_t row_bytes, int64_t columns) {
  const int64_t across = CEIL_DIV(columns, BLOCK);
  for (int64_t first = 0; first < row_count; first += LANES)
    for (int64_t b = 0; b < across; b++)
      pack_tile(tiles++, rows + first * row_bytes + b * FILE_BLOCK_BYTES, row_bytes, MIN(LANES, row_count - first), columns - b * BLOCK);
}
