// What GEMV and GEMM both compute: activation(gate(x)) * up(x) + residual, for each slot of a row.
//
// Their inputs are *operands*: vectors of 16-bit floats, divided by HEADROOM and padded with zeros
// to whole tiles. Each tile's values are in the order that the kernel reads them.
//
// Operands are not int8, although that makes a GEMV alone a little faster. Their scale would depend
// on a whole row, so a kernel would have to precede every matmul, and at one token that costs more
// than it saves. Floats need no scale, so one matmul writes the next one's operand, and lose less.
// Kernels that multiply integers round them themselves (int8_sums.cuh, fixed_point.cuh).
#pragma once
#include "batch.cuh"
#include "unpack.cuh"

// The GEMV kernel's lanes read 8 values at once, and the GEMM kernel's 2.
template <bool GEMV> constexpr int RUN = GEMV ? 8 : 2;

template <bool GEMV> INLINE u32 operand_place(u32 column) {
  constexpr u32 R = RUN<GEMV>;
  return column / TILE_COLUMNS * TILE_COLUMNS + column % 64 / R * 4 * R + column / 64 % 4 * R + column % R;
}

template <bool GEMV> INLINE u32 operand_column(u32 place) {
  constexpr u32 R = RUN<GEMV>;
  return place / TILE_COLUMNS * TILE_COLUMNS + place / R % 4 * 64 + place % TILE_COLUMNS / (4 * R) * R + place % R;
}

struct Matmul {
  Format up, gate;
  Function activation;  // none: there is no gate
  int rows, columns, matrices, slots;
  bool routed;      // an index chooses the matrix of each slot
  bool input_each;  // each slot has its own input
  bool fetched;     // the matrices are offloaded, so a tensor is a table of their addresses
  int next_columns;  // of the matmul that takes the output as its operand

  constexpr bool gated() const { return activation != Function::none; }
  constexpr int strips() const { return ceil_div(rows, TILE_ROWS); }
  constexpr int tiles() const { return ceil_div(columns, TILE_COLUMNS); }
};

struct Strip {
  const u8 *tiles;
  const float *peaks;
};

// Only `up`, `input` and one of the outputs are always there. An output vector is row * slots + slot.
template <Matmul P> struct Operands {
  const u8 *up, *gate;
  const float *up_bias, *gate_bias;
  const u16 *input;
  const float *residual;
  float *output;
  u16 *output_operand;

  // A strip past the end is the last one again.
  template <Format F> INLINE static Strip strip_of(const u8 *tensor, int matrix, int strip) {
    constexpr u64 STRIP_BYTES = P.tiles() * F.bytes();
    if constexpr (P.fetched) tensor = reinterpret_cast<const u8 *const *>(tensor)[matrix], matrix = 0;
    const int index = matrix * P.strips() + least(strip, P.strips() - 1);
    const u8 *peaks = tensor + (P.fetched ? 1 : P.matrices) * P.strips() * STRIP_BYTES;
    return {tensor + index * STRIP_BYTES, reinterpret_cast<const float *>(peaks) + index * TILE_ROWS};
  }

  // Returns the strip's first tile.
  template <Format F> INLINE static const u8 *open_strip(Unpacker<F> &unpacker, const u8 *tensor, int matrix, int index) {
    const Strip strip = strip_of<F>(tensor, matrix, index);
    unpacker.begin_strip(strip.peaks);
    return strip.tiles;
  }

  INLINE const u16 *input_of(int vector) const {
    return input + u64(P.input_each ? vector : vector / P.slots) * (P.tiles() * TILE_COLUMNS);
  }

  INLINE float up_start(int vector, int row) const {
    return (up_bias ? up_bias[row] : 0) + (residual ? residual[u64(vector) * P.rows + row] : 0);
  }

  INLINE float gate_start(int row) const { return gate_bias ? gate_bias[row] : 0; }

  INLINE static float gated(float up_sum, float gate_sum) { return P.gated() ? up_sum * apply<P.activation>(gate_sum) : up_sum; }

  template <bool GEMV> INLINE void write(int vector, int row, float value, float gain = 1) const {
    if (output) output[u64(vector) * P.rows + row] = value;
    if (!output_operand) return;
    const u16 half = pair_f16(value * gain / HEADROOM, 0);
    if constexpr (P.next_columns == P.rows && P.rows % TILE_COLUMNS == 0) {
      output_operand[u64(vector) * P.rows + operand_place<GEMV>(row)] = half;
    } else {
      // The next matmul cuts the same values into vectors of its own, and they share out its padding.
      constexpr u32 COLUMNS = P.next_columns, PADDED = round_up(P.next_columns, TILE_COLUMNS);
      const u32 index = vector * P.rows + row, column = index % COLUMNS;
      u16 *operand = output_operand + index / COLUMNS * PADDED;
      operand[operand_place<GEMV>(column)] = half;
      for (u32 padding = COLUMNS + column; padding < PADDED; padding += COLUMNS) operand[operand_place<GEMV>(padding)] = 0;
    }
  }
};
