// The input of a GEMV. For each unit of 32 columns it has a cell with a scale and the
// sums of the unit's two halves, then cells of signed bytes or, for matrices of floats, 16-bit floats.
#include "halves.glsl"

#define OPERAND_CELLS(bits) (1 + (bits) / 4)

struct Quantized {
  uvec4 header, cell;  // the header is the first thread's to write
  int at;              // of the cell in the unit, or 0 if a neighbour writes it
};

// Four neighbouring threads bring 8 columns each.
Quantized quantize(vec4 low, vec4 high, int bits) {
  const uvec4 sizes = max(floatBitsToUint(low) & 0x7FFFFFFFu, floatBitsToUint(high) & 0x7FFFFFFFu);
  uint size = max(max(sizes.x, sizes.y), max(sizes.z, sizes.w));
  size = max(size, subgroupShuffleXor(size, 1));
  const float peak = nonzero_magnitude(max(size, subgroupShuffleXor(size, 2))), inverse = 1 / peak;
  if (bits == 16) return Quantized(uvec4(floatBitsToUint(peak)), uvec4(halves_of(low * inverse), halves_of(high * inverse)), 1 + LANE % 4);
  const uvec2 own = uvec2(packSnorm4x8(low.xzyw * inverse), packSnorm4x8(high.xzyw * inverse));
  const uvec4 cell = uvec4(own, subgroupShuffleXor(own, 1));
  int sum = 0;
  UNROLL for (int j = 0; j < 4; j++) sum += dotPacked4x8EXT(int(cell[j]), 0x01010101);
  const vec4 header = vec4(1, sum, subgroupShuffleXor(sum, 2), 0) * (peak / 127);
  return Quantized(floatBitsToUint(header), cell, LANE % 2 == 0 ? 1 + LANE % 4 / 2 : 0);
}
