// The prologue and epilogue that are fused into a GEMV (gemv_outputs.cuh), to save the kernels around it.
#pragma once
#include "primitives.cuh"
#include "recurrences.cuh"

// A norm between two matmuls is shared by them. The first writes its output times the gain as
// the operand, and each strip's sum of squares. The second scales its own results by those.
struct Fusion {
  bool mixes;   // the slots are added up, weighted by `routing_weights`
  bool begins_norm, ends_norm;
  int taps;     // of a convolution of the results; the block must have all rows of the step
};

struct FusedOperands {
  const float *routing_weights;
  const float *gain;
  float *output_squares;
  const float *input_squares;
  float epsilon;
  const float *taps;
  Pages history;
};

// Elementwise steps after a matmul. `other` can be asked for before the matmul is known.
template <Function F> struct Applying {
  INLINE float other(int, int) const { return 0; }
  INLINE float operator()(float x, float) const { return apply<F>(x); }
};

// WIDTH is 0 for a constant.
template <Operation O, bool MATMUL_FIRST, int WIDTH, View V> struct Combining {
  const float *others;
  INLINE float other(int row, int i) const { return others[u64(row) * WIDTH + known<V>().at(i)]; }
  INLINE float operator()(float x, float y) const { return MATMUL_FIRST ? combine<O>(x, y) : combine<O>(y, x); }
};

// Each warp turns the sums of squares of a few tokens into their scales.
template <int TOKENS, int COLUMNS> struct NormEnd {
  static constexpr int STRIPS = COLUMNS / TILE_ROWS;
  float squares[TOKENS][STRIPS], scales[TOKENS];

  template <class F> INLINE static void each_strip(F f) {
    UNROLL for (int first = 0; first < STRIPS; first += 32)
      if (STRIPS % 32 == 0 || first + lane_index() < STRIPS) f(first + lane_index());
  }

  INLINE void fetch(const float *from, int count) {
    for (int token = warp_index(); token < count; token += WARPS)
      each_strip([&](int strip) { start_copy<4>(&squares[token][strip], from + token * STRIPS + strip); });
  }

  INLINE void finish(int count, float epsilon) {
    for (int token = warp_index(); token < count; token += WARPS) {
      float total = 0;
      each_strip([&](int strip) { total += squares[token][strip]; });
      if (total = warp_sum(total); lane_index() == 0) scales[token] = rsqrtf(total / COLUMNS + epsilon);
    }
  }
};

// One channel of one row of a convolution, whose state recurrences.cuh describes.
template <int TAPS> struct Convolving {
  static constexpr int KEPT = TAPS - 1;
  float *after;  // the state that this row leaves, if it is kept
  int earlier;   // rows of its span before this one
  float taps[TAPS], before[KEPT];

  template <int WIDTH> INLINE void fetch(const Batch &batch, const FusedOperands &f, int row, int channel) {
    int span = 0;
    for (int s = 1; s < batch.span_count; s++) span += batch.spans[s].first_row <= row;
    const History history(batch, batch.spans[span], f.history);
    const int token = earlier = row - history.first_row;
    after = history.keeps(token) ? history.after(token) + channel : nullptr;
    UNROLL for (int i = 0; i < TAPS; i++) start_copy<4>(&taps[i], f.taps + i * WIDTH + channel);
    UNROLL for (int i = 0; i < KEPT; i++)
      if (token + i < KEPT) start_copy<4>(&before[i], history.before() + (token + i) * WIDTH + channel, !history.fresh);
  }

  // input(n) is the matmul's result n rows before this one.
  template <int WIDTH> INLINE float finish(auto input) const {
    float sum = 0;
    UNROLL for (int i = 0; i < TAPS; i++) {
      const float x = earlier + i < KEPT ? before[least(i, KEPT - 1)] : input(KEPT - i);
      sum += taps[i] * x;
      if (i && after) after[(i - 1) * WIDTH] = x;
    }
    return sum;
  }
};
