// Products with a few tokens, which take as long as reading the weights does.
//
// `split` warps share a strip and take its tiles in turn. Each keeps `depth` tiles in registers,
// and loads the first ones while the kernel before it still runs. Eight tokens cost the same as
// one, since they are the columns of the same tensor-core product.
#pragma once
#include "product.cuh"

struct Streaming {
  int split, depth;
  int eights;          // a block takes up to this many times eight tokens
  int ahead;           // further tiles that each warp asks into the L2 cache before it waits
  bool early_indices;  // the indices were complete before the previous kernel let this one start
};

template <Product P, Streaming S>
INLINE void stream_matmul(int block, int rows, Operands<P> o, const float *indices) {
  constexpr int STRIPS = WARPS / S.split, BLOCKS = ceil_div(P.strips(), STRIPS), TOKENS = 8 * S.eights;
  constexpr int TURNS = ceil_div(P.tiles(), S.split), DEPTH = least(S.depth, TURNS);
  // Two sums for one result let products overlap, where there are no others to do so.
  constexpr int SUMS = P.gated() || S.eights == 1 ? 2 : 1;
  const int lane = lane_index(), warp = warp_index(), own_tile = warp % S.split;
  const int job = block / BLOCKS, slot = job % P.slots, first_strip = block % BLOCKS * STRIPS;
  const int first_row = job / P.slots * (P.routed ? 1 : TOKENS), count = least(rows - first_row, P.routed ? 1 : TOKENS);
  if (count <= 0) return wait_for_previous();

  constexpr bool WAITS_FIRST = P.routed && !S.early_indices;
  if (WAITS_FIRST) wait_for_previous(), let_next_start();
  const int matrix = P.routed ? as_index(static_cast<const volatile float *>(indices)[job], P.matrices) : slot;
  const u64 first_tile = o.first_tile(matrix, first_strip + warp / S.split) + own_tile;
  const auto has = [&](int turn) { return turn < TURNS && (P.tiles() % S.split == 0 || own_tile + turn * S.split < P.tiles()); };
  const auto up_tile = [&](int turn) { return has(turn) ? o.up + (first_tile + turn * S.split) * P.up.bytes() : nullptr; };
  const auto gate_tile = [&](int turn) { return has(turn) ? o.gate + (first_tile + turn * S.split) * P.gate.bytes() : nullptr; };

  Unpacker<P.up> up[DEPTH];
  Unpacker<P.gate> gate[DEPTH];
  UNROLL for (int turn = 0; turn < DEPTH; turn++)
    if (has(turn)) {
      up[turn].load(up_tile(turn));
      if constexpr (P.gated()) gate[turn].load(gate_tile(turn));
    }
  for (int turn = DEPTH; turn < DEPTH + S.ahead && has(turn); turn++) {
    for (int at = lane * 128; at < P.up.bytes(); at += 32 * 128) prefetch(up_tile(turn) + at);
    for (int at = lane * 128; P.gated() && at < P.gate.bytes(); at += 32 * 128) prefetch(gate_tile(turn) + at);
  }
  if (!WAITS_FIRST) wait_for_previous(), let_next_start();

  const auto vector_of = [&](int token) { return (first_row + token) * P.slots + slot; };
  const uint4 *inputs[S.eights];
  UNROLL for (int e = 0; e < S.eights; e++)
    inputs[e] = reinterpret_cast<const uint4 *>(o.input_of(vector_of(least(8 * e + lane / 4, count - 1)))) + own_tile * 32 + lane % 4;

  // Most threads finish one output. Asking for its residual now hides the wait for it.
  const auto token_of = [](int output) { return output / (STRIPS * TILE_ROWS); };
  const auto row_of = [&](int output) { return first_strip * TILE_ROWS + output % (STRIPS * TILE_ROWS); };
  const auto start_of = [&](int output) {
    return token_of(output) < count && row_of(output) < P.rows ? o.up_start(vector_of(token_of(output)), row_of(output)) : 0;
  };
  const float first_start = start_of(threadIdx.x);

  float sums[SUMS][S.eights][4] = {};
  _Pragma("unroll 1") for (int round = 0; round < TURNS; round += DEPTH) {
    UNROLL for (int d = 0; d < DEPTH; d++) {
      if (!has(round + d)) break;
      const u8 *next_up = TURNS > DEPTH ? up_tile(round + d + DEPTH) : nullptr;
      const u8 *next_gate = TURNS > DEPTH ? gate_tile(round + d + DEPTH) : nullptr;
      uint4 x[S.eights];
      UNROLL for (int step = 0; step < 16; step++) {
        u32 a[4];
        const auto multiply = [&](float (&into)[S.eights][4]) {
          UNROLL for (int e = 0; e < S.eights; e++) mma_f16(into[e], a, step % 2 ? x[e].z : x[e].x, step % 2 ? x[e].w : x[e].y);
        };
        if (step % 2 == 0) {
          UNROLL for (int e = 0; e < S.eights; e++) x[e] = inputs[e][(round + d) * S.split * 32 + step * 2];
        }
        up[d].fragment(a, step, next_up);
        multiply(sums[P.gated() ? 0 : step % SUMS]);
        if constexpr (P.gated()) {
          gate[d].fragment(a, step, next_gate);
          multiply(sums[1]);
        }
      }
    }
  }

  auto &parts = *reinterpret_cast<float (*)[WARPS][P.gated() + 1][TOKENS][TILE_ROWS]>(shared_memory());
  UNROLL for (int e = 0; e < S.eights; e++)
    UNROLL for (int i = 0; i < 4; i++) {
      const int token = 8 * e + lane % 4 * 2 + i % 2, row = lane / 4 + i / 2 * 8;
      if (token >= count) continue;
      parts[warp][0][token][row] = sums[0][e][i] + (SUMS == 2 && !P.gated() ? sums[SUMS - 1][e][i] : 0);
      if constexpr (P.gated()) parts[warp][1][token][row] = sums[1][e][i];
    }
  __syncthreads();
  for (int output = threadIdx.x; token_of(output) < count; output += THREADS) {
    const int token = token_of(output), row = row_of(output), first_warp = output / TILE_ROWS % STRIPS * S.split;
    if (row >= P.rows) continue;
    float up_sum = output < THREADS ? first_start : start_of(output), gate_sum = o.gate_start(row);
    UNROLL for (int w = 0; w < S.split; w++) {
      up_sum += parts[first_warp + w][0][token][row % TILE_ROWS];
      if constexpr (P.gated()) gate_sum += parts[first_warp + w][1][token][row % TILE_ROWS];
    }
    o.template finish<true>(vector_of(token), row, up_sum, gate_sum);
  }
}
