// The stages (stages.glsl) that make the operands of products.
#include "operand.glsl"
#include "stages.glsl"

vec4 four_from(Row x, int vector, int columns, int column) {
  vec4 four;
  UNROLL for (int c = 0; c < 4; c++) four[c] = columns % 32 == 0 || column + c < columns ? get(x, vector * columns + column + c) : 0;
  return four;
}

void prepare_streamed(Part part, Row x, Address operand, int row, int vectors, int columns, int bits) {
  const int units = CEIL_DIV(columns, 32);
  BY_THREAD(i, 4 * vectors * units) {
    const int vector = i / (4 * units), column = i % (4 * units) * 8, at = (row * vectors * units + i / 4) * OPERAND_CELLS(bits);
    const Quantized q = quantize(four_from(x, vector, columns, column), four_from(x, vector, columns, column + 4), bits);
    if (LANE % 4 == 0) OutCells(operand).at[at] = q.header;
    if (q.at > 0) OutCells(operand).at[at + q.at] = q.cell;
  }
}

// Each vector is scaled into the range of 16-bit floats, so no input is too large.
void prepare_tiled(Part part, Row x, Address operand, int row, int vectors, int columns, int vector_cells) {
  const int cells = CEIL_DIV(columns, 32) * 4;
  BY_BLOCK(vector, vectors) {
    uint size = 0;
    for (int i = THREAD; i < columns; i += THREADS) size = max(size, magnitude_bits(get(x, vector * columns + i)));
    const float scale = nonzero_magnitude(block_max(size)) / 1024, inverse = 1 / scale;
    OutCells target = OutCells(advanced(operand, row * vectors + vector, 16 * vector_cells));
    for (int i = THREAD; i < cells; i += THREADS)
      target.at[i] = uvec4(halves_of(four_from(x, vector, columns, 8 * i) * inverse), halves_of(four_from(x, vector, columns, 8 * i + 4) * inverse));
    if (THREAD == 0) target.at[cells] = uvec4(floatBitsToUint(scale));
  }
}
