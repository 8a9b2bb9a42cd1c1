// The coarse ops that work a row at a time, for when they are not fused into a larger kernel.
#include "kernel.h"
#include "rotary.h"
#include "vector.h"

enum { SELECT, POSITION, NORM, ROPE, PREVIOUS };

typedef struct {
  int64_t op;
  const float *input;
  const float *table;  // the norm's gain, or RoPE's turns
  float *output;
  int64_t width;
  int64_t selected;
  int64_t head;  // values that a norm or RoPE treats together
  double epsilon;
  int64_t start;
  int64_t pairs;
  int64_t adjacent;
} Args;

static void normalize(float *y, const float *x, const float *gain, int64_t size, float epsilon) {
  const float factor = inverse_rms(x, size, epsilon);
  for (int64_t i = 0; i < size; i += LANES) store_some(y + i, load_some(x + i, size - i) * factor * load_some(gain + i, size - i), size - i);
}

EXPORT int64_t tasks(const Args *a, const Batch *batch) { return batch->rows[a->selected]; }

EXPORT void run(const Args *a, const Batch *batch, int64_t row, void *scratch) {
  const int64_t width = a->width;
  float *y = a->output + row * width;
  switch (a->op) {
    case SELECT:
      memcpy(y, a->input + batch->output_rows[row] * width, width * sizeof *y);
      break;
    case PREVIOUS:
      memset(y, 0, width * sizeof *y);
      for (const Span *span = batch->spans; span < batch->spans + batch->span_count; span++)
        if (row > span->row && row < span->row + span->count) memcpy(y, a->input + (row - 1) * width, width * sizeof *y);
      break;
    case POSITION:
      *y = batch->positions[row];
      break;
    case NORM:
      for (int64_t at = 0; at < width; at += a->head) normalize(y + at, a->input + row * width + at, a->table, a->head, a->epsilon);
      break;
    case ROPE:
      for (int64_t at = 0; at < width; at += a->head)
        rotate(y + at, a->input + row * width + at, a->head, a->table + row * 2 * a->pairs, a->start, a->pairs, a->adjacent);
      break;
  }
}
