// Reads memory, CELLS cells a thread. The write makes the reads count, and hardly ever happens.
#include "common.glsl"

void main() {
  InCells own = InCells(advanced(DATA, BLOCK, 16 * CELLS * THREADS));
  uvec4 sum = uvec4(0);
  UNROLL for (int i = 0; i < CELLS; i++) sum += own.at[i * THREADS + THREAD];
  if (sum == uvec4(1, 2, 3, 4)) OutCells(DATA).at[0] = sum;
}
