// The ops that work a row at a time, for when they are not fused into a larger kernel.
#include "kernel.h"
#include "rotary.h"
#include "vector.h"

enum { SELECT, ADD, MULTIPLY, ACTIVATE, NORM, ROPE };

typedef struct {
  int64_t op;
  const float *input;
  const float *other;  // the second operand, the norm's gain, or RoPE's turns
  float *output;
  int64_t width;
  int64_t selected;
  int64_t activation;
  int64_t head;  // values that a norm or RoPE treats together
  double epsilon;
  int64_t pairs;
  int64_t adjacent;
} Args;

EXPORT int64_t tasks(const Args *a, const Batch *batch) { return batch->rows[a->selected]; }

EXPORT void run(const Args *a, const Batch *batch, int64_t row, void *scratch) {
  const int64_t width = a->width;
  const float *x = a->input + (a->op == SELECT ? batch->output_rows[row] : row) * width;
  float *y = a->output + row * width;
  switch (a->op) {
    case SELECT:
      memcpy(y, x, width * sizeof *y);
      break;
    case ADD:
      for (int64_t i = 0; i < width; i++) y[i] = x[i] + a->other[row * width + i];
      break;
    case MULTIPLY:
      for (int64_t i = 0; i < width; i++) y[i] = x[i] * a->other[row * width + i];
      break;
    case ACTIVATE:
      for (int64_t i = 0; i < width; i += LANES) store_some(y + i, activate(load_some(x + i, width - i), a->activation), width - i);
      break;
    case NORM:
      for (int64_t at = 0; at < width; at += a->head) {
        const float factor = inverse_rms(x + at, a->head, a->epsilon);
        for (int64_t i = 0; i < a->head; i++) y[at + i] = x[at + i] * factor * a->other[i];
      }
      break;
    case ROPE:
      for (int64_t at = 0; at < width; at += a->head)
        rotate(y + at, x + at, a->head, a->other + row * 2 * a->pairs, a->pairs, a->adjacent);
      break;
  }
}
