// Rounds a GEMM's operand (matmul.cuh) to values that lose nothing as int8 with a scale for each 32.
// A thread takes one block. Only trials use this, so that they can hold the int8 GEMM and the other
// to the same results.
#pragma once
#include "matmul.cuh"

INLINE void make_byte_exact(u16 *operand, u64 blocks) {
  constexpr int IN_A_TILE = TILE_COLUMNS / 32;
  const u64 block = u64(blockIdx.x) * THREADS + threadIdx.x;
  if (block >= blocks) return;
  const auto at = [&](int i) -> u16 & { return operand[block / IN_A_TILE * TILE_COLUMNS + operand_place<false>(block % IN_A_TILE * 32 + i)]; };
  float peak = 0;
  for (int i = 0; i < 32; i++) peak = fmaxf(peak, fabsf(from_f16(at(i))));
  for (int i = 0; i < 32 && peak > 0; i++) at(i) = pair_f16(rintf(from_f16(at(i)) * 127 / peak) * peak / 127, 0);
}
