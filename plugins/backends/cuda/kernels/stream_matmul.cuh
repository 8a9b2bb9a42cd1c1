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
  bool bypass;         // weights leave the L1 cache to the inputs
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
  const auto has = [&](int turn) { return turn < TURNS && (P.tiles() % S.split == 0 || own_tile + turn * S.split < P.tiles()); };
  constexpr int UP_STRIDE = S.split * P.up.bytes(), GATE_STRIDE = S.split * P.gate.bytes();
  Unpacker<P.up, S.bypass> up[DEPTH];
  Unpacker<P.gate, S.bypass> gate[DEPTH];
  const u8 *up_tiles, *gate_tiles = nullptr;
  UNROLL for (int turn = 0; turn < DEPTH; turn++) {
    const int strip = first_strip + warp / S.split;
    up_tiles = o.open_strip(up[turn], o.up, matrix, strip) + own_tile * P.up.bytes();
    if (has(turn)) up[turn].load(up_tiles + turn * UP_STRIDE);
    if constexpr (P.gated()) {
      gate_tiles = o.open_strip(gate[turn], o.gate, matrix, strip) + own_tile * P.gate.bytes();
      if (has(turn)) gate[turn].load(gate_tiles + turn * GATE_STRIDE);
    }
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
      const bool has_next = TURNS > DEPTH && has(round + d + DEPTH);
      uint4 x[S.eights];
      UNROLL for (int step = 0; step < 16; step++) {
        u32 a[4];
        const auto multiply = [&](float (&into)[S.eights][4]) {
          UNROLL for (int e = 0; e < S.eights; e++) mma_f16(into[e], a, step % 2 ? x[e].z : x[e].x, step % 2 ? x[e].w : x[e].y);
        };
        if (step % 2 == 0) {
          UNROLL for (int e = 0; e < S.eights; e++) x[e] = inputs[e][(round + d) * S.split * 32 + step * 2];
        }
        up[d].fragment(a, step, up_tiles + DEPTH * UP_STRIDE, has_next);
        multiply(sums[P.gated() ? 0 : step % SUMS]);
        if constexpr (P.gated()) {
          gate[d].fragment(a, step, gate_tiles + DEPTH * GATE_STRIDE, has_next);
          multiply(sums[1]);
        }
      }
      up_tiles += UP_STRIDE, gate_tiles += GATE_STRIDE;
    }
  }

  auto &parts = *reinterpret_cast<float (*)[WARPS][P.gated() + 1][TOKENS][TILE_ROWS]>(shared_memory());
  UNROLL for (int e = 0; e < S.eights; e++)
    UNROLL for (int i = 0; i < 4; i++) {
      const int token = 8 * e + lane % 4 * 2 + i % 2, row = lane / 4 + i / 2 * 8;
      if (token >= count) continue;
      parts[warp][0][token][row] = (sums[0][e][i] + (SUMS == 2 && !P.gated() ? sums[SUMS - 1][e][i] : 0)) * up[0].to_result(i / 2);
      if constexpr (P.gated()) parts[warp][1][token][row] = sums[1][e][i] * gate[0].to_result(i / 2);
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
