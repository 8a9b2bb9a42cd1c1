// Products for a few tokens, which are as fast as the weights can be read:
// OUTPUT = ACTIVATION(GATE x + GATE_BIAS) * (UP x + UP_BIAS) + RESIDUAL.
//
// SPLIT threads share a row, and each keeps DEPTH units on their way from memory. Given a SOURCE,
// the block quantizes its one token itself meanwhile, and normalizes it if there is a GAIN.
// Otherwise it reads TOKENS of a prepared OPERAND.
#include "batch.glsl"
#include "functions.glsl"
#include "operand.glsl"
#include "strips.glsl"

const int CELLS = OPERAND_CELLS(OPERAND_BITS), UNITS = CEIL_DIV(COLUMNS, UNIT), STRIPS = CEIL_DIV(HEIGHT, STRIP_ROWS);
const int OWN_STRIPS = THREADS / (STRIP_ROWS * SPLIT), ACROSS = CEIL_DIV(STRIPS, OWN_STRIPS);
const int TURNS = CEIL_DIV(UNITS, SPLIT);
// The threads of a row that can add up their sums within a subgroup.
const int NEAR = LEAST(MOST(SUBGROUP / STRIP_ROWS, 1), SPLIT);

shared vec2 partial_sums[TOKENS * THREADS / NEAR];
int first_vector;

#ifdef SOURCE
shared uvec4 staged[UNITS * CELLS];
shared float squares[SUBGROUPS];

vec4 four_of(Address row, int column) {
  if (COLUMNS % UNIT == 0) return InVectors(row).at[uint(column) / 4];
  vec4 x;
  UNROLL for (int i = 0; i < 4; i++) x[i] = column + i < COLUMNS ? InFloats(row).at[column + i] : 0;
  return x;
}

void stage_operand() {
  const Address row = advanced(SOURCE, first_vector, 4 * COLUMNS);
  const int ROUNDS = CEIL_DIV(4 * UNITS, THREADS), TOGETHER = LEAST(ROUNDS, 2);
  float square = 0;
  for (int first = 0; first < ROUNDS; first += TOGETHER) {
    vec4 low[TOGETHER], high[TOGETHER];
    UNROLL for (int r = 0; r < TOGETHER; r++) {
      const int own = (first + r) * THREADS + THREAD, column = 8 * min(own, 4 * UNITS - 1);
      low[r] = four_of(row, column), high[r] = four_of(row, column + 4);
#ifdef GAIN
      square += own < 4 * UNITS ? dot(low[r], low[r]) + dot(high[r], high[r]) : 0;
      low[r] *= four_of(GAIN, column), high[r] *= four_of(GAIN, column + 4);
#endif
    }
    UNROLL for (int r = 0; r < TOGETHER; r++) {
      const int unit = ((first + r) * THREADS + THREAD) >> 2;
      if (unit >= UNITS) break;
      const Quantized q = quantize(low[r], high[r], OPERAND_BITS);
      if (LANE % 4 == 0) staged[unit * CELLS] = q.header;
      if (q.at > 0) staged[unit * CELLS + q.at] = q.cell;
    }
  }
#ifdef GAIN
  square = subgroupAdd(square);
  if (LANE == 0) squares[SUBGROUP_INDEX] = square;
#endif
  barrier();
}

uvec4 operand(int token, int at) { return staged[at]; }
#else
uvec4 operand(int token, int at) { return InCells(OPERAND).at[(first_vector + token * VECTORS) * UNITS * CELLS + at]; }
#endif

void accumulate(Layout f, Unit u, int unit, inout float sums[TOKENS]) {
#if OPERAND_BITS == 8
  int codes[8];
  UNROLL for (int j = 0; j < 8; j++) codes[j] = int(codes_of(f, u, j));
  const vec2 low = factors_of(f, u, 0), high = factors_of(f, u, 1);
  const vec2 offsets = vec2(low.y, high.y) - f.zero * vec2(low.x, high.x);
  UNROLL for (int t = 0; t < TOKENS; t++) {
    const vec4 header = uintBitsToFloat(operand(t, unit * CELLS));
    const ivec4 left = ivec4(operand(t, unit * CELLS + 1)), right = ivec4(operand(t, unit * CELLS + 2));
    int first = 0;
    UNROLL for (int j = 0; j < 4; j++) first = dotPacked4x8AccSatEXT(codes[j], left[j], first);
    int second = f.groups == 1 ? first : 0;
    UNROLL for (int j = 0; j < 4; j++) second = dotPacked4x8AccSatEXT(codes[4 + j], right[j], second);
    sums[t] += header.x * (f.groups == 1 ? low.x * second : low.x * first + high.x * second);
    if (f.zero != 0 || f.minimum.kind != K_none) sums[t] += dot(offsets, header.yz);
  }
#else
  float own[TOKENS];
  UNROLL for (int t = 0; t < TOKENS; t++) own[t] = 0;
  UNROLL for (int j = 0; j < 4; j++) {
    const vec4 low = values_of(f, u, 2 * j), high = values_of(f, u, 2 * j + 1);
    UNROLL for (int t = 0; t < TOKENS; t++) {
      const uvec4 x = operand(t, unit * CELLS + 1 + j);
      own[t] += dot(low, floats_of(x.xy)) + dot(high, floats_of(x.zw));
    }
  }
  UNROLL for (int t = 0; t < TOKENS; t++) sums[t] += own[t] * uintBitsToFloat(operand(t, unit * CELLS).x);
#endif
}

void finish(int vector, int row, vec2 sums) {
#ifdef GAIN
  float square = 0;
  UNROLL for (int i = 0; i < SUBGROUPS; i++) square += squares[i];
  sums *= inversesqrt(square / COLUMNS + EPSILON);
#endif
#ifdef UP_BIAS
  sums.x += InFloats(UP_BIAS).at[row];
#endif
#ifdef GATE_BIAS
  sums.y += InFloats(GATE_BIAS).at[row];
#endif
#ifdef GATE
  sums.x *= unary(ACTIVATION, sums.y);
#endif
#ifdef RESIDUAL
  sums.x += InFloats(RESIDUAL).at[vector * HEIGHT + row];
#endif
  Floats(OUTPUT).at[vector * HEIGHT + row] = sums.x;
}

void main() {
  const int first_strip = BLOCK % ACROSS * OWN_STRIPS, slot = BLOCK / ACROSS % SLOTS, first_token = BLOCK / (ACROSS * SLOTS) * TOKENS;
  if (first_token >= ROW_COUNT) return;
  first_vector = first_token * VECTORS + slot % VECTORS;
#ifdef INDICES
  const int matrix = as_index(InFloats(INDICES).at[first_token * SLOTS + slot], MATRICES);
#else
  const int matrix = slot;
#endif
  const uint row = uint(THREAD) % STRIP_ROWS, share = uint(THREAD) / STRIP_ROWS % SPLIT;
  const int strip = matrix * STRIPS + min(first_strip + THREAD / (STRIP_ROWS * SPLIT), STRIPS - 1);
  const Address up = advanced(UP, strip, 4 * UP_LAYOUT.strip_words);
  Unit ups[DEPTH];
#ifdef GATE
  const Address gate = advanced(GATE, strip, 4 * GATE_LAYOUT.strip_words);
  Unit gates[DEPTH];
#define LOAD(d, unit) ups[d] = load_unit(UP_LAYOUT, up, row, unit), gates[d] = load_unit(GATE_LAYOUT, gate, row, unit)
#else
#define LOAD(d, unit) ups[d] = load_unit(UP_LAYOUT, up, row, unit)
#endif
#define WITHIN(unit) (UNITS % SPLIT == 0 ? (unit) : min(unit, uint(UNITS - 1)))

  UNROLL for (int d = 0; d < DEPTH; d++) LOAD(d, WITHIN(share + d * SPLIT));
#ifdef SOURCE
  stage_operand();
#endif
  float up_sums[TOKENS], gate_sums[TOKENS];
  UNROLL for (int t = 0; t < TOKENS; t++) up_sums[t] = gate_sums[t] = 0;
  for (int first = 0; first < TURNS; first += DEPTH)
    UNROLL for (int d = 0; d < DEPTH; d++) {
      const uint unit = share + uint((first + d) * SPLIT);
      if (UNITS % (SPLIT * DEPTH) == 0 || unit < UNITS) {
        accumulate(UP_LAYOUT, ups[d], int(unit), up_sums);
#ifdef GATE
        accumulate(GATE_LAYOUT, gates[d], int(unit), gate_sums);
#endif
      }
      if (first + d + DEPTH < TURNS) LOAD(d, WITHIN(unit + DEPTH * SPLIT));
    }

  UNROLL for (int t = 0; t < TOKENS; t++) {
    vec2 sums = vec2(up_sums[t], gate_sums[t]);
    UNROLL for (int step = 1; step < NEAR; step *= 2) sums += subgroupShuffleXor(sums, step * STRIP_ROWS);
    if (share % NEAR == 0) partial_sums[t * THREADS / NEAR + THREAD / (STRIP_ROWS * NEAR) * STRIP_ROWS + row] = sums;
  }
  barrier();
  UNROLL for (int base = 0; base < TOKENS * OWN_STRIPS * STRIP_ROWS; base += THREADS) {
    const int i = base + THREAD;
    if (i >= TOKENS * OWN_STRIPS * STRIP_ROWS) break;
    const int t = i / (OWN_STRIPS * STRIP_ROWS), own = first_strip * STRIP_ROWS + i % (OWN_STRIPS * STRIP_ROWS);
    vec2 sums = vec2(0);
    UNROLL for (int s = 0; s < SPLIT / NEAR; s++) sums += partial_sums[(i / STRIP_ROWS * (SPLIT / NEAR) + s) * STRIP_ROWS + i % STRIP_ROWS];
    if (own < HEIGHT && first_token + t < ROW_COUNT) finish((first_token + t) * SLOTS + slot, own, sums);
  }
}
