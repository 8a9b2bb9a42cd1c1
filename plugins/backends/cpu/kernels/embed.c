// Looks rows up in a packed matrix, so that a table tied to the output layer is resident once.
//
// Parameters: those of tile.h.
#include "kernel.h"
#include "tile.h"

typedef struct {
  const Tile *table;
  const float *indices;  // or null, to look up the tokens
  float *output;
  int64_t rows;
  int64_t columns;
} Args;

static void unpack_row(float *y, const Tile *tile, int lane, int64_t columns) {
#ifdef FLOAT_KIND
  for (int c = 0; c < MIN(BLOCK, columns); c++) y[c] = load_floats(tile->columns[c], FLOAT_KIND)[lane];
#else
  for (int group = 0; group < GROUPS; group++) {
    const float scale = group_scale(tile, group)[lane], minimum = group_minimum(tile, group)[lane];
    for (int c = group * GROUP; c < (group + 1) * GROUP; c += 4) {
      const uint32_t four = step_levels(tile->codes[c / CHUNK], c % CHUNK / 4)[lane];
      for (int i = 0; i < 4; i++) {
        const uint8_t level = four >> 8 * i ^ LEVEL_FLIP;
        y[c + i] = scale * (level - LEVEL_ZERO) + minimum;
      }
    }
  }
#endif
}

EXPORT int64_t tasks(const Args *a, const Batch *batch) { return batch->rows[0]; }

EXPORT void run(const Args *a, const Batch *batch, int64_t row, void *scratch) {
  const int64_t token = a->indices ? to_index(a->indices[row], a->rows) : MIN(batch->tokens[row], a->rows - 1);
  const int64_t across = CEIL_DIV(a->columns, BLOCK);
  const Tile *strip = a->table + token / LANES * across;
  for (int64_t b = 0; b < across; b++)
    unpack_row(a->output + row * a->columns + b * BLOCK, strip + b, token % LANES, a->columns - b * BLOCK);
}
