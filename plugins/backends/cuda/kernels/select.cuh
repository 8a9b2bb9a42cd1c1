// Radix select: one block finds the largest keys (wide.cuh) of an array without sorting it.
#pragma once
#include "wide.cuh"

// The sum of `own` over the threads before this one. `scratch` is WARPS words of shared memory.
INLINE int sum_before(int own, int &total, int *scratch) {
  const auto running = [](int x) {
    UNROLL for (int step = 1; step < 32; step *= 2)
      if (const int earlier = __shfl_up_sync(ALL_LANES, x, step); lane_index() >= step) x += earlier;
    return x;
  };
  const int in_warp = running(own);
  __syncthreads();
  if (lane_index() == 31) scratch[warp_index()] = in_warp;
  __syncthreads();
  const int warps = running(lane_index() < WARPS ? scratch[lane_index()] : 0);
  total = __shfl_sync(ALL_LANES, warps, 31);
  return __shfl_sync(ALL_LANES, warps, warp_index()) - scratch[warp_index()] + in_warp - own;
}

// Writes the indices of the COUNT largest, in an order that every run repeats, and -1 for those that
// are missing. Keys differ from each other, apart from zeros, which stand for none.
template <int COUNT> INLINE void select_largest(const u64 *keys, int count, float *indices) {
  constexpr int BITS = 11, BINS = 1 << BITS, OWN_BINS = BINS / THREADS, OWN = 8;
  struct Shared {
    int counts[BINS], sums[32], digit, above, equal;
  };
  Shared &shared = *reinterpret_cast<Shared *>(shared_memory());
  const auto each_batch = [&](auto f) {
    for (int first = 0; first < count; first += OWN * THREADS) {
      u64 own[OWN];
      UNROLL for (int j = 0, i = first + threadIdx.x; j < OWN; j++, i += THREADS) own[j] = i < count ? keys[i] : 0;
      f(own);
    }
  };

  // Each pass settles one more digit of the least key that is taken.
  u64 bar = 0, settled = 0;
  for (int wanted = COUNT, shift = 64 - BITS; count > COUNT; shift = most(shift - BITS, 0)) {
    spread<BINS>([&](int bin) { shared.counts[bin] = 0; });
    __syncthreads();
    each_batch([&](const u64 (&own)[OWN]) {
      UNROLL for (int j = 0; j < OWN; j++)
        if (own[j] && (own[j] & settled) == bar) atomicAdd(&shared.counts[own[j] >> shift & BINS - 1], 1);
    });
    __syncthreads();
    const int top = BINS - 1 - threadIdx.x * OWN_BINS;
    int in_bins = 0, total;
    UNROLL for (int b = 0; b < OWN_BINS; b++) in_bins += shared.counts[top - b];
    int above = sum_before(in_bins, total, shared.sums);
    if (total <= wanted) break;
    UNROLL for (int b = 0; b < OWN_BINS; above += shared.counts[top - b++])
      if (const int equal = shared.counts[top - b]; above < wanted && wanted <= above + equal) shared.digit = top - b, shared.above = above, shared.equal = equal;
    __syncthreads();
    bar |= u64(shared.digit) << shift, settled |= u64(BINS - 1) << shift, wanted -= shared.above;
    if (shared.equal == wanted) break;
  }

  int written = 0;
  const auto taken = [&](u64 key) { return key && key >= bar; };
  each_batch([&](const u64 (&own)[OWN]) {
    int here = 0, total;
    UNROLL for (int j = 0; j < OWN; j++) here += taken(own[j]);
    int place = written + sum_before(here, total, shared.sums);
    UNROLL for (int j = 0; j < OWN; j++)
      if (taken(own[j])) indices[place++] = index_of(own[j]);
    written += total;
  });
  for (int i = written + threadIdx.x; i < COUNT; i += THREADS) indices[i] = -1;
}
