// GEMV: a matmul with a few tokens, which takes as long as reading the weights does.
//
// `split` warps share a strip and take its tiles in turn. Each keeps `depth` tiles in registers,
// and loads the first ones while the kernel before it still runs. Eight tokens cost the same as
// one, since they are the columns of the same tensor-core matmul.
#pragma once
#include "gemv_fusion.cuh"

struct GemvConfig {
  int split, depth;
  int eights;          // a block takes up to this many times eight tokens
  bool bypass;         // weights leave the L1 cache to the inputs
  bool staged;         // inputs come through shared memory, and so never queue behind weights
  bool early_indices;  // the indices were complete before the previous kernel let this one start
};

// `steps` are the elementwise part of the epilogue.
template <Matmul P, GemvConfig S, Fusion F>
INLINE void gemv_block(int block, const Batch &batch, int rows, Operands<P> o, const float *indices, FusedOperands f, auto... steps) {
  constexpr int MIXED = F.mixes ? P.slots : 1, SLOTS = P.slots / MIXED, TEAM = S.split * MIXED;
  constexpr int STRIPS = WARPS / TEAM, BLOCKS = ceil_div(P.strips(), STRIPS), TOKENS = P.routed ? 1 : 8 * S.eights;
  constexpr int TURNS = ceil_div(P.tiles(), S.split), DEPTH = least(S.depth, TURNS);
  // Two sums for one result let matmuls overlap, where there are no others to do so.
  constexpr int SUMS = P.gated() || S.eights == 1 ? 2 : 1;
  const int lane = lane_index(), warp = warp_index(), own_tile = warp % S.split;
  const int job = block / BLOCKS, output_slot = job % SLOTS, slot = output_slot + warp / S.split % MIXED;
  const int first_strip = block % BLOCKS * STRIPS, first_row = job / SLOTS * TOKENS, count = least(rows - first_row, TOKENS);
  if (count <= 0) return wait_for_previous();
  // The block's outputs are numbered by token, then by row of the matrix.
  const auto token_of = [](int output) { return output / (STRIPS * TILE_ROWS); };
  const auto row_of = [&](int output) { return first_strip * TILE_ROWS + output % (STRIPS * TILE_ROWS); };
  const auto exists = [&](int output) { return token_of(output) < count && row_of(output) < P.rows; };

  struct Shared {
    union {
      uint4 inputs[S.staged ? TOKENS : 1][32 + 4];  // of one tile, padded so that tokens differ in their banks
      float parts[P.gated() + 1][TOKENS][TILE_ROWS];
    } warps[WARPS];
    NormEnd<F.ends_norm ? TOKENS : 1, F.ends_norm ? P.columns : TILE_ROWS> norm;
    Convolving<most(F.taps, 2)> convolving[F.taps ? TOKENS * STRIPS * TILE_ROWS : 1];
  };
  Shared &shared = *reinterpret_cast<Shared *>(shared_memory());

  constexpr bool WAITS_FIRST = P.routed && !S.early_indices;
  if (WAITS_FIRST) wait_for_previous(), let_next_start();
  const int matrix = P.routed ? as_index(static_cast<const volatile float *>(indices)[first_row * P.slots + slot], P.matrices) : slot;
  const auto has = [&](int turn) { return turn < TURNS && (P.tiles() % S.split == 0 || own_tile + turn * S.split < P.tiles()); };
  constexpr int UP_STRIDE = S.split * P.up.bytes(), GATE_STRIDE = S.split * P.gate.bytes();
  Unpacker<P.up, S.bypass> up[DEPTH];
  Unpacker<P.gate, S.bypass> gate[DEPTH];
  const u8 *up_tiles, *gate_tiles = nullptr;
  UNROLL for (int turn = 0; turn < DEPTH; turn++) {
    const int strip = first_strip + warp / TEAM;
    up_tiles = o.open_strip(up[turn], o.up, matrix, strip) + own_tile * P.up.bytes();
    if (has(turn)) up[turn].load(up_tiles + turn * UP_STRIDE);
    if constexpr (P.gated()) {
      gate_tiles = o.open_strip(gate[turn], o.gate, matrix, strip) + own_tile * P.gate.bytes();
      if (has(turn)) gate[turn].load(gate_tiles + turn * GATE_STRIDE);
    }
  }
  if constexpr (F.taps > 0) {
    for (int output = threadIdx.x; token_of(output) < count; output += THREADS)
      if (exists(output)) shared.convolving[output].template fetch<P.rows>(batch, f, token_of(output), row_of(output));
  }
  if (!WAITS_FIRST) wait_for_previous(), let_next_start();
  if constexpr (F.ends_norm) shared.norm.fetch(f.input_squares + first_row * shared.norm.STRIPS, count);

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
  if (S.staged) stage(0, 0), stage(0, 1);

  // Most threads finish one output. Asking now for all else that it needs hides the wait for that.
  struct Extras {
    float start, gain, others[sizeof...(steps) + 1];
  };
  const auto vector_of = [&](int token) { return (first_row + token) * SLOTS + output_slot; };
  const auto extras_of = [&](int output) {
    const int token = token_of(output), row = row_of(output);
    if (!exists(output)) return Extras{};
    return Extras{o.up_start(vector_of(token), row), F.begins_norm ? f.gain[row] : 1, {steps.other(first_row + token, output_slot * P.rows + row)...}};
  };
  const Extras first_extras = extras_of(threadIdx.x);
  const float share = F.mixes ? f.routing_weights[first_row * P.slots + slot] : 1;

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
        if (S.staged && step % 8 == 0) wait_for_copies<1>(), __syncwarp();
        if (step % 2 == 0) {
          UNROLL for (int e = 0; e < S.eights; e++) x[e] = inputs[e][(S.staged ? 0 : round + d) * S.split * 32 + step * 2];
        }
        if (S.staged && step % 8 == 6) __syncwarp(), stage(round + d + 1, step / 8);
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

  UNROLL for (int e = 0; e < S.eights; e++)
    UNROLL for (int i = 0; i < 4; i++) {
      const int token = 8 * e + lane % 4 * 2 + i % 2, row = lane / 4 + i / 2 * 8;
      if (token >= count) continue;
      shared.warps[warp].parts[0][token][row] = (sums[0][e][i] + (SUMS == 2 && !P.gated() ? sums[SUMS - 1][e][i] : 0)) * up[0].to_result(i / 2) * share;
      if constexpr (P.gated()) shared.warps[warp].parts[1][token][row] = sums[1][e][i] * gate[0].to_result(i / 2);
    }
  if constexpr (F.ends_norm || F.taps) end_copy_group(), wait_for_copies<0>();
  if constexpr (F.ends_norm) shared.norm.finish(count, f.epsilon);
  __syncthreads();

  for (int output = threadIdx.x; token_of(output - lane) < count; output += THREADS) {
    const int token = token_of(output), row = row_of(output), first_warp = output / TILE_ROWS % STRIPS * TEAM;
    const auto total = [&](bool of_gate, int of_token) {
      float sum = 0;
      UNROLL for (int w = 0; w < TEAM; w++) sum += shared.warps[first_warp + w].parts[of_gate][of_token][row % TILE_ROWS];
      return F.ends_norm ? sum * shared.norm.scales[of_token] : sum;
    };
    float value = 0;
    if (exists(output)) {
      const Extras extras = output < THREADS ? first_extras : extras_of(output);
      if constexpr (F.taps > 0) value = shared.convolving[output].template finish<P.rows>([&](int back) { return total(false, token - back); });
      else value = o.gated(extras.start + total(false, token), P.gated() ? o.gate_start(row) + total(true, token) : 0);
      [[maybe_unused]] int step = 0;
      ((value = steps(value, extras.others[step++])), ...);
      o.template write<true>(vector_of(token), row, value, extras.gain);
    }
    if constexpr (F.begins_norm) {
      const float squares = warp_sum<TILE_ROWS>(value * value);
      if (exists(output) && row % TILE_ROWS == 0) f.output_squares[(first_row + token) * P.strips() + row / TILE_ROWS] = squares;
    }
  }
}
