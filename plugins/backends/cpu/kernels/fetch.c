// Has the experts that assign.c listed read from their file, a matrix a task. Only a miss calls Python.
#include "kernel.h"
#include "vector.h"

typedef void Read(int64_t layer, int64_t tensor, int64_t expert);

typedef struct {
  const int32_t *missing;
  Read *read;
  int64_t layer;
  int64_t tensors;
  int64_t matrices;
  int64_t slots;
  int64_t selected;
} Args;

INLINE int64_t most(const Args *a, const Batch *batch) { return MIN(a->matrices, batch->rows[a->selected] * a->slots); }

EXPORT int64_t tasks(const Args *a, const Batch *batch) { return most(a, batch) * a->tensors; }

// Numbered tensor by tensor, so that each thread's share has some of the misses.
EXPORT void run(const Args *a, const Batch *batch, int64_t task, void *scratch) {
  const int64_t count = most(a, batch);
  if (task % count < a->missing[0]) a->read(a->layer, task / count, a->missing[1 + task % count]);
}
