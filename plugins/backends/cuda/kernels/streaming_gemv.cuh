// A GEMV for one token, or for each token's own experts, that keeps the memory busy from one kernel
// to the next.
//
// A block takes half of a multiprocessor and several strips, whose tiles its warps take in turn.
// Each has `depth` on their way by bulk copies. The next kernel may start in the other half once
// the last are asked for, so its first tiles follow them without a gap. fixed_point.cuh multiplies.
#pragma once
#include "fixed_point.cuh"
#include "gemv_outputs.cuh"

struct Streaming {
  int strips, depth;
  bool early_indices;  // the indices were complete before the previous kernel let this one start
};

template <Matmul P, Streaming S, Fusion F>
INLINE void streaming_gemv(int block, int blocks, const Batch &batch, int rows, Operands<P> o, const float *indices, FusedOperands f, auto... steps) {
  using Outputs = GemvOutputs<P, F, 1, S.strips>;
  // A unit is one strip of one slot's matrix, and an item one of its tiles.
  constexpr u32 MIXED = Outputs::MIXED, UNITS = MIXED * S.strips, TILES = P.tiles(), ITEMS = UNITS * TILES, TEAM = least(WARPS, TILES);
  constexpr int UP_BYTES = P.up.bytes(), GATE_BYTES = P.gated() ? P.gate.bytes() : 0, MATRICES = P.gated() + 1, GROUP = least(P.up.group, P.gate.group);
  struct Shared {
    uint4 tiles[WARPS][S.depth][(UP_BYTES + GATE_BYTES) / 16];
    FixedPoint inputs[MIXED * TILES];
    float parts[MATRICES][UNITS][TEAM][TILE_ROWS];
    Arrivals arrivals[WARPS][S.depth];
    Outputs::Shared fused;
  };
  Shared &shared = *reinterpret_cast<Shared *>(shared_memory());
  const Outputs outputs(block, blocks, rows);
  const u32 lane = lane_index(), warp = __shfl_sync(ALL_LANES, warp_index(), 0);
  if (lane < S.depth) shared.arrivals[warp][lane].open();
  __syncwarp();

  constexpr bool WAITS_FIRST = P.routed && !S.early_indices;
  if (WAITS_FIRST) wait_for_previous();
  // Lane m knows the matrix of the block's m-th slot.
  const int matrix = outputs.matrix(indices, outputs.slot + least(lane, MIXED - 1));
  if (outputs.idle()) return wait_for_previous();
  const u8 *up_tiles = o.template strip_of<P.up>(o.up, matrix, outputs.first_strip).tiles;
  const u8 *gate_tiles = P.gated() ? o.template strip_of<P.gate>(o.gate, matrix, outputs.first_strip).tiles : nullptr;
  const u32 own_strips = P.strips() % S.strips ? least(S.strips, P.strips() - outputs.first_strip) : S.strips;
  const auto fetch = [&](u32 item, u32 place) {
    if (item >= ITEMS || lane != item / (S.strips * TILES)) return;
    const u32 own = item % (S.strips * TILES), tile = own < own_strips * TILES ? own : 0;
    Arrivals &arrivals = shared.arrivals[warp][place];
    arrivals.expect(UP_BYTES + GATE_BYTES);
    arrivals.start_copy(shared.tiles[warp][place], up_tiles + tile * UP_BYTES, UP_BYTES);
    if constexpr (P.gated()) arrivals.start_copy(shared.tiles[warp][place] + UP_BYTES / 16, gate_tiles + tile * GATE_BYTES, GATE_BYTES);
  };
  // Whatever is asked for after the weights waits for all of them. So if the inputs are ready, they go first.
  const auto fetch_first = [&] {
    _Pragma("unroll 1") for (u32 d = 0; d < S.depth; d++) fetch(warp + d * WARPS, d);
  };
  if (!WAITS_FIRST) fetch_first();

  const auto wait = [] {
    if (!WAITS_FIRST) wait_for_previous();
  };

  const auto multiply = [&] {
    constexpr int OWN_INPUTS = ceil_div(MIXED * TILES, WARPS), TOGETHER = least(OWN_INPUTS, 10);
    const int vector = outputs.first_row * P.slots + outputs.slot;
    const float share = F.mixes ? f.routing_weights[vector + least(lane, MIXED - 1)] : 1;
    _Pragma("unroll 1") for (u32 done = 0; done < OWN_INPUTS; done += TOGETHER) {
      uint4 pieces[TOGETHER];
      const auto each = [&](auto f) {
        UNROLL for (int n = 0; n < TOGETHER; n++)
          if (const u32 i = (done + n) * WARPS + warp; i < MIXED * TILES) f(i, pieces[n]);
      };
      each([&](u32 i, uint4 &piece) { piece = reinterpret_cast<const uint4 *>(o.input_of(vector + i / TILES))[i % TILES * 32 + lane]; });
      if (done == 0) {
        if (WAITS_FIRST) fetch_first();
        if (ITEMS <= S.depth * WARPS) let_next_start();
      }
      each([&](u32 i, uint4 piece) { shared.inputs[i].template convert<GROUP>(piece); });
    }
    __syncthreads();

    OwnInputs x;
    float sums[MATRICES][2] = {};
    _Pragma("unroll 1") for (u32 item = warp, turn = 0; item < ITEMS; item += WARPS, turn++) {
      const u32 unit = item / TILES, tile = item % TILES, place = turn % S.depth;
      const u8 *staged = reinterpret_cast<const u8 *>(shared.tiles[warp][place]);
      x.read(shared.inputs[unit / S.strips * TILES + tile]);
      shared.arrivals[warp][place].wait(turn / S.depth);
      FixedPointProduct<P.up>().template add<GROUP>(sums[0], Staged{staged}, x);
      if constexpr (P.gated()) FixedPointProduct<P.gate>().template add<GROUP>(sums[1], Staged{staged + UP_BYTES}, x);
      if constexpr (ITEMS > S.depth * WARPS) {
        __syncwarp();
        fetch(item + S.depth * WARPS, place);
        if (item + (S.depth + 1) * WARPS >= ITEMS) let_next_start();
      }
      if (tile + WARPS < TILES) continue;
      const float weight = F.mixes ? __shfl_sync(ALL_LANES, share, unit / S.strips) : 1;
      UNROLL for (int which = 0; which < MATRICES; which++) {
        const bool half = lane % 2;
        float sum = (half ? sums[which][1] : sums[which][0]) + __shfl_xor_sync(ALL_LANES, half ? sums[which][0] : sums[which][1], 1);
        sum += __shfl_xor_sync(ALL_LANES, sum, 2);
        if (lane % 4 < 2) shared.parts[which][unit][tile % WARPS][lane / 4 + 8 * half] = sum * weight;
        sums[which][0] = sums[which][1] = 0;
      }
    }
  };

  const auto sum = [&](bool of_gate, int, int strip, int row) {
    float total = 0;
    repeat<MIXED * TEAM>([&](int i) { total += shared.parts[of_gate][i / TEAM * S.strips + strip][i % TEAM][row]; });
    return total;
  };
  outputs.make(shared.fused, batch, o, f, wait, multiply, sum, steps...);
}
