// Products for many tokens: a block multiplies TOKENS vectors by ROWS rows of the matrix, STEP
// units at a time, unpacking them into shared memory while the next are on their way.
//
// The OPERAND has each vector as 16-bit floats, then their scale. Given BUNDLES (route.glsl), a
// block's vectors are those that chose one matrix.
#include "batch.glsl"

const int STRIDE = 4 * STEP + 1, STAGE = (TOKENS + ROWS) * STRIDE;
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
Unit units[OWN_UNITS];
uvec4 cells[OWN_CELLS];

int source_of(int vector) { return max(vector, 0) / (SLOTS / VECTORS) * VECTOR_CELLS; }

#define EACH(i, count, own) UNROLL for (uint n = 0, i = uint(THREAD); n < own; n++, i += THREADS) if ((count) % THREADS == 0 || i < (count))

void fetch(int first) {
  EACH(i, ROWS * STEP, OWN_UNITS) units[n] = load_unit(LAYOUT, strips[n], i % STRIP_ROWS, uint(first) + i / ROWS);
  EACH(i, TOKENS * 4 * STEP, OWN_CELLS) cells[n] = InCells(OPERAND).at[sources[n] + uint(4 * first)];
}

void stage(int at) {
  EACH(i, TOKENS * 4 * STEP, OWN_CELLS) room[at + i / (4 * STEP) * STRIDE + i % (4 * STEP)] = cells[n];
  EACH(i, ROWS * STEP, OWN_UNITS) UNROLL for (int j = 0; j < 4; j++)
    room[at + (TOKENS + i % ROWS) * STRIDE + i / ROWS * 4 + j] =
        uvec4(halves_of(LAYOUT, units[n], 2 * j, WEIGHT_GAIN), halves_of(LAYOUT, units[n], 2 * j + 1, WEIGHT_GAIN));
}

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
    strips[n] = advanced(WEIGHTS, matrix * STRIPS + min((first_row + int(i % ROWS)) / STRIP_ROWS, STRIPS - 1), 4 * LAYOUT.strip_words);

  const int token = TEAM_INDEX / TEAMS_ACROSS * DOWN * FRAGMENT_M, row = TEAM_INDEX % TEAMS_ACROSS * OWN * FRAGMENT_N;
  Sums sums[DOWN * OWN];
  UNROLL for (int i = 0; i < DOWN * OWN; i++) sums[i] = Sums(0);
  fetch(0);
  [[dont_unroll]] for (int unit = 0, at = 0; unit < UNITS; unit += STEP, at = (STAGES - 1) * STAGE - at) {
    if (STAGES == 1) barrier();
    stage(at);
    barrier();
    fetch(min(unit + STEP, UNITS - STEP));
    MULTIPLY(sums, 0, DOWN, OWN, STEP * UNIT, at, STRIDE, token, load_transposed, at + TOKENS * STRIDE, STRIDE, row)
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
