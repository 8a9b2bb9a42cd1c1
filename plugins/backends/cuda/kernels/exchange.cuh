// What offloaded experts exchange with the host (gpu/offloading/exchange.py), through its memory.
#pragma once
#include "common.cuh"

template <int WIDTH> INLINE void copy_vector(int vector, const float *from, float *to) {
  const u64 first = u64(vector) * WIDTH;
  if constexpr (WIDTH % 4 == 0)
    spread<WIDTH / 4>([&](int i) { reinterpret_cast<uint4 *>(to + first)[i] = reinterpret_cast<const uint4 *>(from + first)[i]; });
  else
    spread<WIDTH>([&](int i) { to[first + i] = from[first + i]; });
}

// A block sends a row. The host may be watching the indices, so they come last.
template <int EXPERTS, int SLOTS, int WIDTH, int HOST_ROWS>
INLINE void send(int row, int rows, const float *indices, const float *source, volatile int *sent_indices, float *sent_source) {
  wait_for_previous();
  if (row >= rows) return;
  if (rows <= HOST_ROWS) copy_vector<WIDTH>(row, source, sent_source), __threadfence_system();
  __syncthreads();
  spread<SLOTS>([&](int slot) { sent_indices[row * SLOTS + slot] = as_index(indices[row * SLOTS + slot], EXPERTS); });
}

// A block takes a slot. The wait is short: the CPU has the weights in memory, and needs no Python.
template <int SLOTS, int WIDTH, int HOST_ROWS>
INLINE void merge(int vector, int rows, const float *host_indices, const volatile int *host_busy, const float *host_output, float *output) {
  wait_for_previous(), let_next_start();
  if (rows > HOST_ROWS || vector >= rows * SLOTS || host_indices[vector] < 0) return;
  if (threadIdx.x == 0) {
    while (*host_busy) {}
    __threadfence_system();
  }
  __syncthreads();
  copy_vector<WIDTH>(vector, host_output, output);
}
