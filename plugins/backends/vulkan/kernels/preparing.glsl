// The row ops (row_ops.glsl) that make the operands of matmuls.
#include "operand.glsl"
#include "row_ops.glsl"

float one_from(Row x, int vector, int columns, int column) { return columns % 32 == 0 || column < columns ? get(x, vector * columns + column) : 0; }

vec4 four_from(Row x, int vector, int columns, int column) {
  vec4 four;
  UNROLL for (int c = 0; c < 4; c++) four[c] = one_from(x, vector, columns, column + c);
  return four;
}

void prepare_gemv(Part part, Row x, Address operand, int row, int vectors, int columns, int bits) {
  const int units = CEIL_DIV(columns, 32);
  BY_THREAD(i, 4 * vectors * units) {
    const int vector = i / (4 * units), column = i % (4 * units) * 8, at = (row * vectors * units + i / 4) * OPERAND_CELLS(bits);
    const Quantized q = quantize(four_from(x, vector, columns, column), four_from(x, vector, columns, column + 4), bits);
    if (LANE % 4 == 0) OutCells(operand).at[at] = q.header;
    if (q.at > 0) OutCells(operand).at[at + q.at] = q.cell;
  }
}

// Each vector is scaled into the range of 16-bit floats, so no input is too large.
void prepare_gemm(Part part, Row x, Address operand, int row, int vectors, int columns, int vector_cells) {
  const int words = CEIL_DIV(columns, 32) * 16, threads = vectors / part.count > 1 && columns <= 32 * SUBGROUP ? SUBGROUP : THREADS;
  BY_TEAM(vector, vectors, threads) {
    uint size = 0;
    WALK(i, columns, threads, size = max(size, magnitude_bits(get(x, vector * columns + i))))
    const float scale = nonzero_magnitude(threads == THREADS ? block_max(size) : greatest_of_lanes(size)) / 1024, inverse = 1 / scale;
    OutWords target = OutWords(advanced(operand, row * vectors + vector, 16 * vector_cells));
    IN_TURNS(words, threads) {
      vec2 pairs[TOGETHER];
      OF_TURN(i, words, threads, pairs[nth] = vec2(one_from(x, vector, columns, 2 * i), one_from(x, vector, columns, 2 * i + 1)))
      OF_TURN(i, words, threads, if (wanted) target.at[i] = pack_halves(pairs[nth] * inverse))
    }
    if (THREAD % threads == 0) target.at[words] = floatBitsToUint(scale);
  }
}
