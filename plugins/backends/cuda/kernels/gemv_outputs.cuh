// What both GEMV kernels do around their products: the fused prologue and epilogue (gemv_fusion.cuh).
#pragma once
#include "gemv_fusion.cuh"

// A block's outputs, which are numbered by token, then by row of the matrix.
template <Matmul P, Fusion F, int TOKENS, int STRIPS> struct GemvOutputs {
  static constexpr int MIXED = F.mixes ? P.slots : 1, SLOTS = P.slots / MIXED, BLOCKS = ceil_div(P.strips(), STRIPS);
  struct Shared {
    NormEnd<F.ends_norm ? TOKENS : 1, F.ends_norm ? P.columns : TILE_ROWS> norm;
    Convolving<most(F.taps, 2)> convolving[F.taps ? TOKENS * STRIPS * TILE_ROWS : 1];
  };
  int slot, first_strip, first_row, count;

  // The blocks of all rows for one strip are neighbours, so an expert that two rows share is read once.
  INLINE GemvOutputs(int block, int blocks, int rows) {
    const int jobs = blocks / BLOCKS, job = P.routed ? block % jobs : block / BLOCKS;
    slot = job % SLOTS, first_strip = (P.routed ? block / jobs : block % BLOCKS) * STRIPS;
    first_row = job / SLOTS * TOKENS, count = least(rows - first_row, TOKENS);
  }

  // A plain matrix's first blocks always have tokens, so they need not wait to learn the step's rows.
  INLINE bool idle() const { return (P.routed || first_row) && count <= 0; }

  INLINE int matrix(const float *indices, int own_slot) const {
    return P.routed ? as_index(static_cast<const volatile float *>(indices)[first_row * P.slots + own_slot], P.matrices) : own_slot;
  }

  // Calls `wait` to wait for the previous kernel, and `multiply` to leave sums in shared memory.
  // sum(of_gate, token, strip, row) then adds them up. `steps` are the elementwise part of the epilogue.
  INLINE void make(Shared &shared, const Batch &batch, const Operands<P> &o, const FusedOperands &f, auto wait, auto multiply, auto sum, auto... steps) const {
    const auto token_of = [](int output) { return output / (STRIPS * TILE_ROWS); };
    const auto row_of = [&](int output) { return first_strip * TILE_ROWS + output % (STRIPS * TILE_ROWS); };
    const auto exists = [&](int output) { return token_of(output) < count && row_of(output) < P.rows; };
    if constexpr (F.taps > 0) {
      for (int output = threadIdx.x; token_of(output) < count; output += THREADS)
        if (exists(output)) shared.convolving[output].template fetch<P.rows>(batch, f, token_of(output), row_of(output));
    }
    wait();
    if constexpr (F.ends_norm) shared.norm.fetch(f.input_squares + first_row * shared.norm.STRIPS, count);

    // Most threads finish one output. Asking now for all else that it needs hides the wait for that.
    struct Extras {
      float start, gain, others[sizeof...(steps) + 1];
    };
    const auto vector_of = [&](int token) { return (first_row + token) * SLOTS + slot; };
    const auto extras_of = [&](int output) {
      const int token = token_of(output), row = row_of(output);
      if (!exists(output)) return Extras{};
      return Extras{o.up_start(vector_of(token), row), F.begins_norm ? f.gain[row] : 1, {steps.other(first_row + token, slot * P.rows + row)...}};
    };
    const Extras first_extras = extras_of(threadIdx.x);

    multiply();
    if constexpr (F.ends_norm || F.taps) end_copy_group(), wait_for_copies<0>();
    if constexpr (F.ends_norm) shared.norm.finish(count, f.epsilon);
    __syncthreads();

    for (int output = threadIdx.x; token_of(output - lane_index()) < count; output += THREADS) {
      const int token = token_of(output), row = row_of(output);
      const auto total = [&](bool of_gate, int of_token) {
        return sum(of_gate, of_token, output / TILE_ROWS % STRIPS, row % TILE_ROWS) * (F.ends_norm ? shared.norm.scales[of_token] : 1);
      };
      float value = 0;
      if (exists(output)) {
        const Extras extras = TOKENS * STRIPS * TILE_ROWS <= THREADS || output < THREADS ? first_extras : extras_of(output);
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
      if constexpr (TOKENS * STRIPS * TILE_ROWS <= THREADS) break;
    }
  }
};
