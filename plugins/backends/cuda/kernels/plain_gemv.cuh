// GEMV: a matmul with a few tokens, which takes as long as reading the weights does.
//
// `split` warps share a strip and take its tiles in turn. Each keeps `depth` tiles in registers,
// and loads the first ones while the kernel before it still runs. Eight tokens cost the same as
// one, since they are the columns of the same tensor-core matmul.
#pragma once
#include "gemv_outputs.cuh"

struct GemvConfig {
  int split, depth;
  int eights;          // a block takes up to this many times eight tokens
  bool staged;         // inputs come through shared memory, and so never queue behind weights
  bool early_indices;  // the indices were complete before the previous kernel let this one start
};

template <Matmul P, GemvConfig S, Fusion F>
INLINE void plain_gemv(int block, int blocks, const Batch &batch, int rows, Operands<P> o, const float *indices, FusedOperands f, auto... steps) {
  constexpr int MIXED = F.mixes ? P.slots : 1, TEAM = S.split * MIXED, STRIPS = WARPS / TEAM, TOKENS = P.routed ? 1 : 8 * S.eights;
  constexpr int TURNS = ceil_div(P.tiles(), S.split), DEPTH = least(S.depth, TURNS);
  // Two sums for one result let matmuls overlap, where there are no others to do so.
  constexpr int SUMS = P.gated() || S.eights == 1 ? 2 : 1;
  const int lane = lane_index(), warp = warp_index(), own_tile = warp % S.split;
  using Outputs = GemvOutputs<P, F, TOKENS, STRIPS>;
  const Outputs outputs(block, blocks, rows);
  const int slot = outputs.slot + warp / S.split % MIXED, first_row = outputs.first_row, count = outputs.count;

  struct Shared {
    union {
      uint4 inputs[S.staged ? TOKENS : 1][32 + 4];  // of one tile, padded so that tokens differ in their banks
      float parts[P.gated() + 1][TOKENS][TILE_ROWS];
    } warps[WARPS];
    Outputs::Shared fused;
  };
  Shared &shared = *reinterpret_cast<Shared *>(shared_memory());

  constexpr bool WAITS_FIRST = P.routed && !S.early_indices;
  if (WAITS_FIRST) wait_for_previous(), let_next_start();
  const int matrix = outputs.matrix(indices, slot);
  if (outputs.idle()) return wait_for_previous();
  const auto has = [&](int turn) { return turn < TURNS && (P.tiles() % S.split == 0 || own_tile + turn * S.split < P.tiles()); };
  constexpr int UP_STRIDE = S.split * P.up.bytes(), GATE_STRIDE = S.split * P.gate.bytes();
  Unpacker<P.up> up[DEPTH];
  Unpacker<P.gate> gate[DEPTH];
  const u8 *up_tiles, *gate_tiles = nullptr;
  UNROLL for (int turn = 0; turn < DEPTH; turn++) {
    const int strip = outputs.first_strip + warp / TEAM;
    up_tiles = o.open_strip(up[turn], o.up, matrix, strip) + own_tile * P.up.bytes();
    if (has(turn)) up[turn].load(up_tiles + turn * UP_STRIDE);
    if constexpr (P.gated()) {
      gate_tiles = o.open_strip(gate[turn], o.gate, matrix, strip) + own_tile * P.gate.bytes();
      if (has(turn)) gate[turn].load(gate_tiles + turn * GATE_STRIDE);
    }
  }

  const auto first_inputs = [&](int token) { return reinterpret_cast<const uint4 *>(o.input_of((first_row + token) * P.slots + slot)) + own_tile * 32; };
  const uint4 *inputs[S.eights];
  UNROLL for (int e = 0; e < S.eights; e++) {
    const int token = least(8 * e + lane / 4, count - 1);
    inputs[e] = (S.staged ? shared.warps[warp].inputs[token] : first_inputs(token)) + lane % 4;
  }
  // Each half of a tile's inputs is replaced as soon as it has been read.
  const auto stage = [&](int turn, int half) {
    const int place = 16 * half + lane % 16;
    if (has(turn)) {
      UNROLL for (int pair = 0; pair < TOKENS; pair += 2)
        if (const int token = pair + lane / 16; token < count)
          start_copy<16, true>(&shared.warps[warp].inputs[token][place], first_inputs(token) + turn * S.split * 32 + place);
    }
    end_copy_group();
  };
  const auto wait = [&] {
    if (!WAITS_FIRST) wait_for_previous(), let_next_start();
  };

  const auto multiply = [&] {
    if (S.staged) stage(0, 0), stage(0, 1);
    const float share = F.mixes ? f.routing_weights[first_row * P.slots + slot] : 1;

    float sums[SUMS][S.eights][4] = {};
    _Pragma("unroll 1") for (int round = 0; round < TURNS; round += DEPTH) {
      UNROLL for (int d = 0; d < DEPTH; d++) {
        if (!has(round + d)) break;
        const bool has_next = TURNS > DEPTH && has(round + d + DEPTH);
        uint4 x[S.eights];
        UNROLL for (int step = 0; step < 16; step++) {
          u32 a[4];
          const auto add_products = [&](float (&into)[S.eights][4]) {
            UNROLL for (int e = 0; e < S.eights; e++) mma_f16(into[e], a, step % 2 ? x[e].z : x[e].x, step % 2 ? x[e].w : x[e].y);
          };
          if (S.staged && step % 8 == 0) wait_for_copies<1>(), __syncwarp();
          if (step % 2 == 0) {
            UNROLL for (int e = 0; e < S.eights; e++) x[e] = inputs[e][(S.staged ? 0 : round + d) * S.split * 32 + step * 2];
          }
          if (S.staged && step % 8 == 6) __syncwarp(), stage(round + d + 1, step / 8);
          up[d].fragment(a, step, up_tiles + DEPTH * UP_STRIDE, has_next);
          add_products(sums[P.gated() ? 0 : step % SUMS]);
          if constexpr (P.gated()) {
            gate[d].fragment(a, step, gate_tiles + DEPTH * GATE_STRIDE, has_next);
            add_products(sums[1]);
          }
        }
        up_tiles += UP_STRIDE, gate_tiles += GATE_STRIDE;
      }
    }

    UNROLL for (int e = 0; e < S.eights; e++)
      UNROLL for (int i = 0; i < 4; i++) {
        const int token = 8 * e + lane % 4 * 2 + i % 2, row = lane / 4 + i / 2 * 8;
        if (token >= count) continue;
        shared.warps[warp].parts[0][token][row] = (sums[0][e][i] + (SUMS == 2 && !P.gated() ? sums[SUMS - 1][e][i] : 0)) * up[0].to_result(i / 2) * share;
        if constexpr (P.gated()) shared.warps[warp].parts[1][token][row] = sums[1][e][i] * gate[0].to_result(i / 2);
      }
  };

  const auto sum = [&](bool of_gate, int token, int strip, int row) {
    float total = 0;
    UNROLL for (int w = 0; w < TEAM; w++) total += shared.warps[strip * TEAM + w].parts[of_gate][token][row];
    return total;
  };
  outputs.make(shared.fused, batch, o, f, wait, multiply, sum, steps...);
}
