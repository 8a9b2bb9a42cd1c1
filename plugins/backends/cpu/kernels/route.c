// Sorts slots by matrix (routes.h), so that each expert is read once for all of its tokens.
#include "kernel.h"
#include "routes.h"
#include "vector.h"

typedef struct {
  const float *indices;
  Route *routes;    // [matrices]
  int32_t *sorted;  // [slots in the step]
  int32_t *next;    // [matrices], for counting
  int64_t matrices;
  int64_t slots;
  int64_t selected;
  int64_t skips;  // whether a slot with a negative index is left out
} Args;

EXPORT int64_t tasks(const Args *a, const Batch *batch) { return batch->rows[a->selected] > 0; }

INLINE int wanted(const Args *a, int64_t slot) { return !(a->skips && a->indices[slot] < 0); }

EXPORT void run(const Args *a, const Batch *batch, int64_t task, void *scratch) {
  const int64_t slots = batch->rows[a->selected] * a->slots;
  memset(a->next, 0, a->matrices * sizeof *a->next);
  for (int64_t slot = 0; slot < slots; slot++) a->next[to_index(a->indices[slot], a->matrices)] += wanted(a, slot);
  int32_t used = 0, first = 0;
  for (int32_t matrix = 0; matrix < a->matrices; matrix++) {
    const int32_t count = a->next[matrix];
    if (count) a->routes[used++] = (Route){matrix, first, count};
    a->next[matrix] = first, first += count;
  }
  while (used < MIN(a->matrices, slots)) a->routes[used++] = (Route){0};
  for (int64_t slot = 0; slot < slots; slot++)
    if (wanted(a, slot)) a->sorted[a->next[to_index(a->indices[slot], a->matrices)]++] = slot;
}
