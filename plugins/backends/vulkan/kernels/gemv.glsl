// GEMV: a matmul for a few tokens, which is as fast as the weights can be read:
// OUTPUT = ACTIVATION(GATE x + GATE_BIAS) * (UP x + UP_BIAS) + RESIDUAL.
//
// SPLIT threads share a row, and each keeps DEPTH units on their way from memory. Given a SOURCE,
// the block quantizes its one token itself meanwhile. With a GAIN it normalizes that first: as a
// whole, or in runs of RUN that are then multiplied by FACTORS. Otherwise it reads TOKENS of a
// prepared OPERAND. Given ROUTING_WEIGHTS, a block has all MIXED slots of its rows, and adds them up.
#include "gemv_fusion.glsl"
#include "operand.glsl"
#include "strips.glsl"

const int CELLS = OPERAND_CELLS(OPERAND_BITS), UNITS = CEIL_DIV(COLUMNS, UNIT), STRIPS = CEIL_DIV(HEIGHT, STRIP_ROWS);
const int SHARERS = SPLIT * MIXED, OWN_STRIPS = THREADS / (STRIP_ROWS * SHARERS), ACROSS = CEIL_DIV(STRIPS, OWN_STRIPS);
const int TURNS = CEIL_DIV(UNITS, SPLIT), OUTPUTS = SLOTS / MIXED;
// The threads of a row that can add up their sums within a subgroup.
const int NEAR = LEAST(MOST(SUBGROUP / STRIP_ROWS, 1), SPLIT);

shared vec2 partial_sums[TOKENS * THREADS / NEAR];
int first_vector, own_vector;  // of the block, and this thread's counted from there

#ifdef SOURCE
#if defined(GAIN) && !defined(FACTORS)
#define WHOLE_NORM
#endif
const int STAGED_UNITS = LEAST(MIXED, VECTORS) * UNITS;
shared uvec4 staged[STAGED_UNITS * CELLS];
shared float squares[SUBGROUPS];

vec4 four_of(Address row, int column) {
  if (COLUMNS % UNIT == 0) return InVectors(row).at[uint(column) / 4];
  vec4 x;
  UNROLL for (int i = 0; i < 4; i++) x[i] = column + i < COLUMNS ? InFloats(row).at[column + i] : 0;
  return x;
}

void stage_operand() {
  const int ROUNDS = CEIL_DIV(4 * STAGED_UNITS, THREADS), TOGETHER = LEAST(ROUNDS, 2);
  float square = 0;
  for (int first = 0; first < ROUNDS; first += TOGETHER) {
    vec4 low[TOGETHER], high[TOGETHER];
    UNROLL for (int r = 0; r < TOGETHER; r++) {
      const int own = (first + r) * THREADS + THREAD, piece = min(own, 4 * STAGED_UNITS - 1);
      const int vector = STAGED_UNITS == UNITS ? 0 : piece / (4 * UNITS), column = 8 * (piece - vector * 4 * UNITS);
      const Address row = advanced(SOURCE, first_vector + vector, 4 * COLUMNS);
      low[r] = four_of(row, column), high[r] = four_of(row, column + 4);
#ifdef WHOLE_NORM
      square += own < 4 * UNITS ? dot(low[r], low[r]) + dot(high[r], high[r]) : 0;
      low[r] *= four_of(GAIN, column), high[r] *= four_of(GAIN, column + 4);
#elif defined(FACTORS)
      const Address factors = advanced(FACTORS, first_vector, 4 * COLUMNS);
      square = dot(low[r], low[r]) + dot(high[r], high[r]);
      low[r] *= four_of(GAIN, column & RUN - 1) * four_of(factors, column);
      high[r] *= four_of(GAIN, column + 4 & RUN - 1) * four_of(factors, column + 4);
      UNROLL for (int step = 1; step < RUN / 8; step *= 2) square += subgroupShuffleXor(square, step);
      const float scale = inversesqrt(square / RUN + EPSILON);
      low[r] *= scale, high[r] *= scale;
#endif
    }
    UNROLL for (int r = 0; r < TOGETHER; r++) {
      const int unit = ((first + r) * THREADS + THREAD) >> 2;
      if (unit >= STAGED_UNITS) break;
      const Quantized q = quantize(low[r], high[r], OPERAND_BITS);
      if (LANE % 4 == 0) staged[unit * CELLS] = q.header;
      if (q.at > 0) staged[unit * CELLS + q.at] = q.cell;
    }
  }
#ifdef WHOLE_NORM
  square = subgroupAdd(square);
  if (LANE == 0) squares[SUBGROUP_INDEX] = square;
#endif
  barrier();
}

uvec4 operand(int token, int at) { return staged[own_vector * UNITS * CELLS + at]; }
#else
uvec4 operand(int token, int at) { return InCells(OPERAND).at[(first_vector + own_vector + token * VECTORS) * UNITS * CELLS + at]; }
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

void finish(int token, int slot, int row, vec2 sums) {
  const int at = (token * OUTPUTS + slot) * HEIGHT + row;
#ifdef WHOLE_NORM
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
  sums.x += InFloats(RESIDUAL).at[at];
#endif
#ifdef TAPS
  sums.x = convolve(row, sums.x);
#endif
  Floats(OUTPUT).at[at] = elementwise(sums.x, token, slot * HEIGHT + row);
}

void main() {
  const int first_strip = BLOCK % ACROSS * OWN_STRIPS, first_slot = BLOCK / ACROSS % OUTPUTS, first_token = BLOCK / (ACROSS * OUTPUTS) * TOKENS;
  if (first_token >= ROW_COUNT) return;
  const int slot = first_slot + int(uint(THREAD) / (STRIP_ROWS * SPLIT) % MIXED);
  first_vector = first_token * VECTORS + first_slot % VECTORS, own_vector = (slot - first_slot) % VECTORS;
#ifdef SCORES
  const int matrix = min(index_of_rank(first_token, slot), MATRICES - 1);
#elif defined(INDICES)
  const int matrix = as_index(InFloats(INDICES).at[first_token * SLOTS + slot], MATRICES);
#else
  const int matrix = slot;
#endif
  const uint row = uint(THREAD) % STRIP_ROWS, share = uint(THREAD) / STRIP_ROWS % SPLIT;
  const int strip = min(first_strip + THREAD / (STRIP_ROWS * SHARERS), STRIPS - 1);
  const Address up = strip_of(UP_LAYOUT, UP, matrix, STRIPS, strip);
  Unit ups[DEPTH];
#ifdef GATE
  const Address gate = strip_of(GATE_LAYOUT, GATE, matrix, STRIPS, strip);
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
#ifdef ROUTING_WEIGHTS
  const float own_share = InFloats(ROUTING_WEIGHTS).at[first_token * SLOTS + slot];
#else
  const float own_share = 1;
#endif
#ifdef TAPS
  if (THREAD < OWN_STRIPS * STRIP_ROWS) read_history(min(first_strip * STRIP_ROWS + THREAD, HEIGHT - 1));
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
    vec2 sums = vec2(up_sums[t] * own_share, gate_sums[t]);
    UNROLL for (int step = 1; step < NEAR; step *= 2) sums += subgroupShuffleXor(sums, step * STRIP_ROWS);
    if (share % NEAR == 0) partial_sums[t * THREADS / NEAR + THREAD / (STRIP_ROWS * NEAR) * STRIP_ROWS + row] = sums;
  }
  barrier();
  UNROLL for (int base = 0; base < TOKENS * OWN_STRIPS * STRIP_ROWS; base += THREADS) {
    const int i = base + THREAD;
    if (i >= TOKENS * OWN_STRIPS * STRIP_ROWS) break;
    const int t = i / (OWN_STRIPS * STRIP_ROWS), own = first_strip * STRIP_ROWS + i % (OWN_STRIPS * STRIP_ROWS);
    vec2 sums = vec2(0);
    UNROLL for (int s = 0; s < SHARERS / NEAR; s++) sums += partial_sums[(i / STRIP_ROWS * (SHARERS / NEAR) + s) * STRIP_ROWS + i % STRIP_ROWS];
    if (own < HEIGHT && first_token + t < ROW_COUNT) finish(first_token + t, first_slot, own, sums);
  }
}
