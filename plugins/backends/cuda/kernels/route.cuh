// Sorts the output vectors of a routed matmul by their matrix. One block does all of it.
#pragma once
#include "common.cuh"

// Vectors that use one matrix: `count` of them, from place `first` of the order.
struct alignas(16) Bundle {
  int matrix, first, count, unused;
};

// Writes all `capacity` bundles; the last ones are empty.
template <int MATRICES, int BUNDLE>
INLINE void route(int vectors, int capacity, const float *indices, int *order, Bundle *bundles) {
  int *counts = reinterpret_cast<int *>(shared_memory()), *firsts = counts + MATRICES, *first_bundles = firsts + MATRICES;
  spread<MATRICES>([&](int m) { counts[m] = 0; });
  let_next_start();
  wait_for_previous();
  __syncthreads();
  for (int v = threadIdx.x; v < vectors; v += THREADS) atomicAdd(&counts[as_index(indices[v], MATRICES)], 1);
  for (int b = threadIdx.x; b < capacity; b += THREADS) bundles[b] = {};
  __syncthreads();
  spread<MATRICES>([&](int m) {
    int first = 0, first_bundle = 0;
    for (int before = 0; before < m; before++) first += counts[before], first_bundle += ceil_div(counts[before], BUNDLE);
    firsts[m] = first, first_bundles[m] = first_bundle;
  });
  spread<MATRICES>([&](int m) {
    for (int done = 0; done < counts[m]; done += BUNDLE)
      bundles[first_bundles[m] + done / BUNDLE] = {m, firsts[m] + done, least(counts[m] - done, BUNDLE)};
  });
  __syncthreads();
  for (int v = threadIdx.x; v < vectors; v += THREADS) order[atomicAdd(&firsts[as_index(indices[v], MATRICES)], 1)] = v;
}
