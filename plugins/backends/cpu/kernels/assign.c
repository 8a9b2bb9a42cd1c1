// Gives a slot to each chosen expert that has none, and lists those for fetch.c.
//
// The slot is the one unused for longest. If this step needs them all, the expert goes to the
// overflow, for this step only.
#include "kernel.h"
#include "routes.h"
#include "vector.h"

typedef struct {
  const Route *routes;
  int32_t *slot_of;  // [matrices], -1 for none
  int32_t *held;     // [capacity]: the expert in each slot, or -1
  int64_t *used_at;  // [capacity]
  int32_t *missing;  // a count, then experts
  int64_t *counts;   // steps, experts needed, experts fetched
  int64_t capacity;
  int64_t matrices;
  int64_t slots;
  int64_t selected;
} Args;

EXPORT int64_t tasks(const Args *a, const Batch *batch) { return batch->rows[a->selected] > 0; }

static int64_t stalest(const Args *a, int64_t now) {
  int64_t found = -1;
  for (int64_t slot = 0; slot < a->capacity; slot++)
    if (a->used_at[slot] < (found < 0 ? now : a->used_at[found])) found = slot;
  return found;
}

EXPORT void run(const Args *a, const Batch *batch, int64_t task, void *scratch) {
  const int64_t most = MIN(a->matrices, batch->rows[a->selected] * a->slots), now = ++a->counts[0];
  int64_t needed = 0, missing = 0;
  for (; needed < most && a->routes[needed].count; needed++) {
    const int32_t expert = a->routes[needed].matrix;
    if (a->slot_of[expert] < 0) a->missing[++missing] = expert;
    else a->used_at[a->slot_of[expert]] = now;
  }
  for (int64_t i = 1, slot; i <= missing && (slot = stalest(a, now)) >= 0; i++) {
    if (a->held[slot] >= 0) a->slot_of[a->held[slot]] = -1;
    a->held[slot] = a->missing[i], a->slot_of[a->missing[i]] = slot, a->used_at[slot] = now;
  }
  a->missing[0] = missing, a->counts[1] += needed, a->counts[2] += missing;
}
