// Accepts a draft on the GPU, so that the next one is under way before the host has seen the tokens.
#pragma once
#include "batch.cuh"

// In the host's memory, as cuda/outcomes.py writes it. `count` + 1 outcomes follow, each of `size` pieces.
struct alignas(16) Outcomes {
  int count, size, drafted[MAX_SPANS];
};

// Copies the outcome for as many draft tokens as the sampled ones confirm.
INLINE void choose_outcome(int block, int blocks, const int *sampled, const Outcomes *outcomes, uint4 *target) {
  wait_for_previous();
  const int lane = lane_index(), count = outcomes->count, size = outcomes->size, drafted = outcomes->drafted[lane];
  const u32 confirmed = __ballot_sync(ALL_LANES, lane < count && sampled[lane] == drafted);
  const uint4 *chosen = reinterpret_cast<const uint4 *>(outcomes + 1) + __popc(confirmed & ~(confirmed + 1)) * size;
  for (int i = block * THREADS + threadIdx.x; i < size; i += blocks * THREADS) target[i] = chosen[i];
}
