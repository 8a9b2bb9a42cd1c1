// What both matrix kernels compute: activation(gate(x)) * up(x) + residual, for each slot of a row.
//
// Their inputs are *operands*: vectors of 16-bit floats, divided by HEADROOM and padded with zeros
// to whole tiles. For the streaming kernel, each 32 values are in the order that lanes read them.
#pragma once
#include "batch.cuh"
#include "unpack.cuh"

template <bool STREAMED> INLINE int operand_place(int column) {
  return STREAMED ? (column & ~30) | (column & 6) << 2 | (column & 24) >> 2 : column;
}

struct Product {
  Format up, gate;
  Function activation;  // none: there is no gate
  int rows, columns, matrices, slots;
  bool routed;      // an index chooses the matrix of each slot
  bool input_each;  // each slot has its own input

  constexpr bool gated() const { return activation != Function::none; }
  constexpr int strips() const { return ceil_div(rows, TILE_ROWS); }
  constexpr int tiles() const { return ceil_div(columns, TILE_COLUMNS); }
};

// Only `up`, `input` and one of the outputs are always there. An output vector is row * slots + slot.
template <Product P> struct Operands {
  const u8 *up, *gate;
  const float *up_bias, *gate_bias;
  const u16 *input;
  const float *residual;
  float *output;
  u16 *output_operand;

  INLINE static u64 first_tile(int matrix, int strip) { return u64(matrix * P.strips() + least(strip, P.strips() - 1)) * P.tiles(); }

  INLINE const u16 *input_of(int vector) const {
    return input + u64(P.input_each ? vector : vector / P.slots) * (P.tiles() * TILE_COLUMNS);
  }

  INLINE float up_start(int vector, int row) const {
    return (up_bias ? up_bias[row] : 0) + (residual ? residual[u64(vector) * P.rows + row] : 0);
  }

  INLINE float gate_start(int row) const { return gate_bias ? gate_bias[row] : 0; }

  template <bool STREAMED> INLINE void finish(int vector, int row, float up_sum, float gate_sum) const {
    const float value = P.gated() ? up_sum * apply<P.activation>(gate_sum) : up_sum;
    if (output) output[u64(vector) * P.rows + row] = value;
    if (output_operand) output_operand[u64(vector) * P.rows + operand_place<STREAMED>(row)] = pair_f16(value / HEADROOM, 0);
  }
};
