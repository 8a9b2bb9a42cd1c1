// Reads memory as fast as the device can.
#pragma once
#include "common.cuh"

INLINE void read_all(const uint4 *data, u32 *result) {
  u32 seen = 0;
  UNROLL for (int i = 0; i < 8; i++) {
    const uint4 v = load_once(data + (u64(blockIdx.x) * 8 + i) * THREADS + threadIdx.x);
    seen ^= v.x ^ v.y ^ v.z ^ v.w;
  }
  if (seen == 0x12345678) *result = seen;  // keeps the loads
}
