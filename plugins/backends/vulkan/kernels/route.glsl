// Sorts a step's vectors by the matrix that each chose, into ORDER, and cuts them into BUNDLES of
// at most BUNDLE: a matrix, a place in the order, and a count. One block does it all.
#include "batch.glsl"
#include "reductions.glsl"

shared int places[MATRICES];

int matrix_of(int vector) { return as_index(InFloats(INDICES).at[vector], MATRICES); }

void main() {
  const int vectors = ROW_COUNT * SLOTS;
  for (int m = THREAD; m < MATRICES; m += THREADS) places[m] = 0;
  barrier();
  for (int v = THREAD; v < vectors; v += THREADS) atomicAdd(places[matrix_of(v)], 1);
  barrier();
  int placed = 0, bundled = 0;
  for (int first = 0; first < MATRICES; first += THREADS) {
    const int m = first + THREAD, count = m < MATRICES ? places[m] : 0;
    const ivec2 earlier = block_counts(count), bundles = block_counts(CEIL_DIV(count, BUNDLE));
    if (m < MATRICES) places[m] = placed + earlier.x;
    for (int b = 0; b * BUNDLE < count; b++)
      OutCells(BUNDLES).at[bundled + bundles.x + b] = uvec4(m, placed + earlier.x + b * BUNDLE, min(count - b * BUNDLE, BUNDLE), 0);
    placed += earlier.y, bundled += bundles.y;
  }
  for (int b = bundled + THREAD; b < CAPACITY; b += THREADS) OutCells(BUNDLES).at[b] = uvec4(0);
  barrier();
  for (int v = THREAD; v < vectors; v += THREADS) OutWords(ORDER).at[atomicAdd(places[matrix_of(v)], 1)] = uint(v);
}
