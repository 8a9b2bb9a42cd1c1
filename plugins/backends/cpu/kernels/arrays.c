// The primitives that work along an axis. A row is `outer` independent parts of x, y and the output.
#include "kernel.h"
#include "vector.h"

enum { CONCAT, SUM, LARGEST, TOP_K, GATHER, SCATTER, MATMUL };

typedef struct {
  int64_t op;
  const float *x;
  const float *y;
  int64_t x_row;  // floats from one row to the next: 0 for a constant
  int64_t y_row;
  float *output;
  int64_t outer;
  int64_t x_size;  // of one part
  int64_t y_size;
  int64_t size;
  int64_t columns;  // of a matmul
  int64_t selected;
} Args;

INLINE vf fold(int largest, vf a, vf b) { return largest ? pick(a == a, larger(a, b), a) : a + b; }

// x is [count][inner].
INLINE void reduce(int largest, float *output, const float *x, int64_t count, int64_t inner) {
  if (inner == 1) {
    const vf neutral = splat(largest ? -__builtin_inff() : 0);
    vf total = neutral;
    for (int64_t i = 0; i < count; i += LANES)
      total = fold(largest, total, pick(LANE_NUMBERS < (int32_t)(count - i), load_some(x + i, count - i), neutral));
    *output = (largest ? max_across(total) : sum_across(total))[0];
    return;
  }
  for (int64_t c = 0; c < inner; c += LANES) {
    vf total = load_some(x + c, inner - c);
    for (int64_t i = 1; i < count; i++) total = fold(largest, total, load_some(x + i * inner + c, inner - c));
    store_some(output + c, total, inner - c);
  }
}

// Insertion into a short sorted list: most values lose to its last and cost one comparison.
static void top_k(float *best, int64_t k, const float *x, int64_t count) {
  float last = 0;
  for (int64_t i = 0; i < count; i++) {
    if (i >= k && !(x[i] > last)) continue;
    int64_t place = MIN(i, k - 1);
    for (; place && x[i] > x[(int64_t)best[place - 1]]; place--) best[place] = best[place - 1];
    best[place] = i, last = x[(int64_t)best[MIN(i, k - 1)]];
  }
}

static void matmul(float *output, const float *x, const float *y, int64_t rows, int64_t depth, int64_t columns) {
  for (int64_t r = 0; r < rows; r++)
    for (int64_t c = 0; c < columns; c += LANES) {
      vf sum = {0};
      for (int64_t k = 0; k < depth; k++) sum += x[r * depth + k] * load_some(y + k * columns + c, columns - c);
      store_some(output + r * columns + c, sum, columns - c);
    }
}

EXPORT int64_t tasks(const Args *a, const Batch *batch) { return batch->rows[a->selected]; }

EXPORT void run(const Args *a, const Batch *batch, int64_t row, void *scratch) {
  for (int64_t part = 0; part < a->outer; part++) {
    const float *x = a->x + row * a->x_row + part * a->x_size, *y = a->y + row * a->y_row + part * a->y_size;
    float *output = a->output + (row * a->outer + part) * a->size;
    switch (a->op) {
      case CONCAT:
        memcpy(output, x, a->x_size * sizeof *x), memcpy(output + a->x_size, y, a->y_size * sizeof *y);
        break;
      case SUM: reduce(0, output, x, a->x_size / a->size, a->size); break;
      case LARGEST: reduce(1, output, x, a->x_size / a->size, a->size); break;
      case TOP_K: top_k(output, a->size, x, a->x_size); break;
      case GATHER:
        for (int64_t i = 0; i < a->size; i++) output[i] = x[to_index(y[i], a->x_size)];
        break;
      case SCATTER:
        memset(output, 0, a->size * sizeof *output);
        for (int64_t i = 0; i < a->x_size; i++) output[to_index(y[i], a->size)] += x[i];
        break;
      case MATMUL: matmul(output, x, y, a->size / a->columns, a->y_size / a->columns, a->columns); break;
    }
  }
}
