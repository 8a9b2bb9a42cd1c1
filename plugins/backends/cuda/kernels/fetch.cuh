// Brings chosen experts from the computer's memory into a layer's slots, without the host.
//
// An offloaded tensor holds a `Fetched`, then at byte 256 the peaks of all its matrices. Their tiles
// are in pinned host memory, which kernels read across the bus. Neither kernel here overlaps
// another: they replace weights, which matmuls read through caches that assume no change.
#pragma once
#include "common.cuh"

constexpr int FETCHED_BYTES = 256;

struct Fetched {
  const int *slot_of;  // -1 for a matrix that is in the overflow, if anywhere
  u8 *slots, *overflow;
  const u8 *source;
  u64 matrix_bytes;

  INLINE u8 *matrix(int index) const {
    const int slot = static_cast<const volatile int *>(slot_of)[index];
    return slot < 0 ? overflow + index * matrix_bytes : slots + slot * matrix_bytes;
  }
};

template <int EXPERTS> struct Slots {
  u64 *reported;  // in host memory: experts needed, and fetched
  u64 needed, fetched, step, capacity, missing_count;
  u64 used_at[EXPERTS];  // by slot
  int slot_of[EXPERTS], held[EXPERTS], missing[EXPERTS];
};

// The n-th missing expert takes the slot that was n-th longest unused, unless this step needs it.
template <int EXPERTS> INLINE void assign(int choices, const float *indices, Slots<EXPERTS> *s) {
  enum { HIT, MISS };
  wait_for_previous();
  u64 *used_at = reinterpret_cast<u64 *>(shared_memory());
  int *use = reinterpret_cast<int *>(used_at + EXPERTS), *counts = use + EXPERTS;
  const int capacity = s->capacity;
  const u64 now = s->step + 1;
  spread<EXPERTS>([&](int e) { use[e] = 0, used_at[e] = s->used_at[e]; });
  spread<MISS + 1>([&](int kind) { counts[kind] = 0; });
  __syncthreads();
  for (int choice = threadIdx.x; choice < choices; choice += THREADS) atomicAdd(&use[as_index(indices[choice], EXPERTS)], 1);
  __syncthreads();
  spread<EXPERTS>([&](int e) {
    if (!use[e]) return;
    const int slot = s->slot_of[e];
    if (slot < 0) s->missing[atomicAdd(&counts[MISS], 1)] = e;
    else s->used_at[slot] = used_at[slot] = now, atomicAdd(&counts[HIT], 1);
  });
  __syncthreads();
  spread<EXPERTS>([&](int slot) {
    if (slot >= capacity || used_at[slot] == now || !counts[MISS]) return;
    int staler = 0;
    for (int other = 0; other < capacity; other++) staler += used_at[other] < used_at[slot] || (used_at[other] == used_at[slot] && other < slot);
    if (staler >= counts[MISS]) return;
    if (s->held[slot] >= 0) s->slot_of[s->held[slot]] = -1;
    s->slot_of[s->held[slot] = s->missing[staler]] = slot, s->used_at[slot] = now;
  });
  if (threadIdx.x == 0) {
    s->step = now, s->missing_count = counts[MISS];
    s->reported[0] = s->needed += counts[HIT] + counts[MISS];
    s->reported[1] = s->fetched += counts[MISS];
  }
}

// All blocks share each matrix, so that even one miss keeps the bus full.
template <int EXPERTS> INLINE void fetch(int block, int blocks, const Slots<EXPERTS> *s, auto... tensors) {
  constexpr int AT_ONCE = 4;
  wait_for_previous();
  const int count = s->missing_count, stride = blocks * THREADS;
  const auto copy = [&](const Fetched *tensor) {
    const int words = tensor->matrix_bytes / sizeof(uint4);
    // A task is one word of one missing matrix. Each thread asks for several before it stores any.
    for (u64 first = block * THREADS + threadIdx.x, end = u64(count) * words; first < end; first += u64(AT_ONCE) * stride) {
      uint4 read[AT_ONCE], *targets[AT_ONCE];
      UNROLL for (int i = 0; i < AT_ONCE; i++) {
        const u64 task = first + u64(i) * stride;
        if (task >= end) break;
        const int expert = s->missing[task / words], word = task % words;
        targets[i] = reinterpret_cast<uint4 *>(tensor->matrix(expert)) + word;
        read[i] = reinterpret_cast<const uint4 *>(tensor->source + expert * tensor->matrix_bytes)[word];
      }
      UNROLL for (int i = 0; i < AT_ONCE; i++)
        if (first + u64(i) * stride < end) *targets[i] = read[i];
    }
  };
  (copy(tensors), ...);
}
