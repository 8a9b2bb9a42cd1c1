// GEMM, for many tokens: a block multiplies TOKENS vectors by ROWS rows of the matrix, STEP
// units at a time. Each half of a step has its place in shared memory, so one is unpacked while the
// other is multiplied, and the next step is on its way meanwhile. With FRAGMENTS_AHEAD, a half also
// moves on to registers while the one before it is multiplied.
//
// The OPERAND has each vector as 16-bit floats, then their scale. Given BUNDLES (route.glsl), a
// block's vectors are those that chose one matrix.
#include "batch.glsl"

const int STRIDE = 4 * STEP + 1, HALF_CELLS = 2 * STEP, HALF_DEPTH = 8 * HALF_CELLS;
#include "fragments.glsl"
#include "strips.glsl"

// Lifts small weights out of the range in which 16-bit floats lose precision.
const float WEIGHT_GAIN = 16;
const int UNITS = CEIL_DIV(COLUMNS, UNIT), STRIPS = CEIL_DIV(HEIGHT, STRIP_ROWS), ACROSS = CEIL_DIV(HEIGHT, ROWS);
const int TEAMS_DOWN = TEAMS / TEAMS_ACROSS, DOWN = TOKENS / TEAMS_DOWN / FRAGMENT_M, OWN = ROWS / TEAMS_ACROSS / FRAGMENT_N;
const int OWN_UNITS = CEIL_DIV(ROWS * STEP, THREADS), OWN_CELLS = CEIL_DIV(TOKENS * 4 * STEP, THREADS);

shared int outputs[TOKENS];  // the vector that each token writes, or -1
shared float scales[TOKENS];

Address strips[OWN_UNITS];
uint sources[OWN_CELLS];
Unit units[OWN_UNITS], next_units[OWN_UNITS];
uvec4 cells[OWN_CELLS], next_cells[OWN_CELLS];

int source_of(int vector) { return max(vector, 0) / (SLOTS / VECTORS) * VECTOR_CELLS; }

#define EACH(i, count, own) UNROLL for (uint n = 0, i = uint(THREAD); n < own; n++, i += THREADS) if ((count) % THREADS == 0 || i < (count))

// Takes up the step that was on its way, and sends for the one that starts at unit `first`.
void advance(int first) {
  const uint unit = uint(min(first, UNITS - STEP));
  EACH(i, ROWS * STEP, OWN_UNITS) units[n] = next_units[n], next_units[n] = load_unit(LAYOUT, strips[n], i % STRIP_ROWS, unit + i / ROWS);
  EACH(i, TOKENS * 4 * STEP, OWN_CELLS) cells[n] = next_cells[n], next_cells[n] = InCells(OPERAND).at[sources[n] + 4 * unit];
}

void stage(int part) {
  EACH(i, TOKENS * 4 * STEP, OWN_CELLS) if (i / HALF_CELLS % 2 == part) room[i / (4 * STEP) * STRIDE + i % (4 * STEP)] = cells[n];
  EACH(i, ROWS * STEP, OWN_UNITS) UNROLL for (int j = 0; j < 4; j++) {
    const uint cell = i / ROWS % STEP * 4 + j;
    if (cell / HALF_CELLS == part)
      room[(TOKENS + i % ROWS) * STRIDE + cell] = uvec4(halves_of(LAYOUT, units[n], 2 * j, WEIGHT_GAIN), halves_of(LAYOUT, units[n], 2 * j + 1, WEIGHT_GAIN));
  }
}

#define MULTIPLY_HALF(part) MULTIPLY(sums, 0, DOWN, OWN, HALF_DEPTH, (part) * HALF_CELLS, STRIDE, token, load_transposed, TOKENS * STRIDE + (part) * HALF_CELLS, STRIDE, row)
#define LOAD_FRAGMENTS(part)                                                                                                         \
  UNROLL for (int i = 0; i < DOWN; i++) load_left(lefts[(part) * DOWN + i], (part) * HALF_CELLS, STRIDE, token + i * FRAGMENT_M, 0); \
  UNROLL for (int j = 0; j < OWN; j++) load_transposed(rights[(part) * OWN + j], TOKENS * STRIDE + (part) * HALF_CELLS, STRIDE, 0, row + j * FRAGMENT_N)
#define MULTIPLY_FRAGMENTS(part) \
  UNROLL for (int i = 0; i < DOWN * OWN; i++) sums[i] = multiply_add(lefts[(part) * DOWN + i / OWN], rights[(part) * OWN + i % OWN], sums[i])

void main() {
  const int first_row = BLOCK % ACROSS * ROWS, bundle = BLOCK / ACROSS;
#ifdef BUNDLES
  const ivec4 found = ivec4(InCells(BUNDLES).at[bundle]);
  const int matrix = found.x, first = found.y, count = found.z;
#define VECTOR(token) InInts(ORDER).at[first + (token)]
#else
  const int matrix = bundle % SLOTS, first = bundle / SLOTS * TOKENS, count = ROW_COUNT - first;
#define VECTOR(token) ((first + (token)) * SLOTS + matrix)
#endif
  if (count <= 0) return;
  for (int token = THREAD; token < TOKENS; token += THREADS) {
    const int vector = outputs[token] = token < count ? VECTOR(token) : -1;
    scales[token] = uintBitsToFloat(InCells(OPERAND).at[source_of(vector) + 4 * UNITS].x) / WEIGHT_GAIN;
  }
  barrier();
  EACH(i, TOKENS * 4 * STEP, OWN_CELLS) sources[n] = uint(source_of(outputs[i / (4 * STEP)])) + i % (4 * STEP);
  EACH(i, ROWS * STEP, OWN_UNITS)
    strips[n] = strip_of(LAYOUT, WEIGHTS, matrix, STRIPS, min((first_row + int(i % ROWS)) / STRIP_ROWS, STRIPS - 1));

  const int token = TEAM_INDEX / TEAMS_ACROSS * DOWN * FRAGMENT_M, row = TEAM_INDEX % TEAMS_ACROSS * OWN * FRAGMENT_N;
  Sums sums[DOWN * OWN];
  UNROLL for (int i = 0; i < DOWN * OWN; i++) sums[i] = Sums(0);
  advance(0);
  advance(STEP);
  stage(0);
  if (FRAGMENTS_AHEAD == 1) {
    Left lefts[2 * DOWN];
    Right rights[2 * OWN];
    barrier();
    LOAD_FRAGMENTS(0);
    [[dont_unroll]] for (int unit = 0; unit < UNITS; unit += STEP) {
      stage(1);
      advance(unit + 2 * STEP);
      barrier();
      LOAD_FRAGMENTS(1);
      MULTIPLY_FRAGMENTS(0);
      stage(0);
      barrier();
      LOAD_FRAGMENTS(0);
      MULTIPLY_FRAGMENTS(1);
    }
  } else {
    [[dont_unroll]] for (int unit = 0; unit < UNITS; unit += STEP) {
      barrier();
      MULTIPLY_HALF(0)
      stage(1);
      advance(unit + 2 * STEP);
      barrier();
      MULTIPLY_HALF(1)
      stage(0);
    }
  }
  barrier();

  // Only shared memory shows which thread holds which sum.
  const int WIDE = FRAGMENT_N / 4, CELLS = FRAGMENT_M * WIDE, scratch = TEAM_INDEX * CELLS;
  UNROLL for (int i = 0; i < DOWN * OWN; i++) {
    store_sums(sums[i], room, scratch, WIDE);
    team_barrier();
    UNROLL for (int base = 0; base < CELLS; base += TEAM) {
      const int cell = base + THREAD % TEAM;
      if (cell >= CELLS) break;
      const int own = token + i / OWN * FRAGMENT_M + cell / WIDE, column = first_row + row + i % OWN * FRAGMENT_N + cell % WIDE * 4;
      const vec4 x = uintBitsToFloat(room[scratch + cell]) * scales[own];
      if (outputs[own] < 0 || column >= HEIGHT) continue;
      const Address target = advanced(OUTPUT, outputs[own], 4 * HEIGHT);
      if (HEIGHT % 4 == 0) OutCells(target).at[column / 4] = floatBitsToUint(x);
      else UNROLL for (int c = 0; c < 4; c++) if (column + c < HEIGHT) Floats(target).at[column + c] = x[c];
    }
    team_barrier();
  }
}
