// `ops.GatedDelta`, token by token. The state is [head][value][key]. LANES threads hold one value's
// column in registers, and a block stages the inputs of STAGED tokens at a time.
#include "batch.glsl"

const int COLUMNS = THREADS / LANES, ACROSS = CEIL_DIV(VALUE_DIM, COLUMNS), OWN = CEIL_DIV(KEY_DIM, 4 * LANES), CELLS = OWN * LANES;
const int KEY_WIDTH = KEY_HEADS * KEY_DIM, WIDTH = 2 * KEY_WIDTH + HEADS * VALUE_DIM;

shared vec4 queries_and_keys[STAGED * 2 * CELLS];
shared float inverse_lengths[STAGED * 2];
shared float values[STAGED * COLUMNS];
shared vec2 gates[STAGED];

// Unrolled, so that all of a thread's loads are on their way together.
#define EACH(i, n) UNROLL for (int base = 0, i = min(THREAD, (n) - 1); base < (n); base += THREADS, i = min(base + THREAD, (n) - 1))
#define INPUT_OF(token) InFloats(advanced(INPUT, first_row + min(token, count - 1), 4 * WIDTH))

void stage(int first_row, int count, int head, int first_column) {
  const int key_head = TILED ? head % KEY_HEADS : head / (HEADS / KEY_HEADS);
  EACH(i, STAGED * 2 * CELLS) {
    const int start = i / CELLS % 2 * KEY_WIDTH + key_head * KEY_DIM, key = i % CELLS * 4;
    vec4 four;
    UNROLL for (int c = 0; c < 4; c++) four[c] = KEY_DIM % (4 * LANES) == 0 || key + c < KEY_DIM ? INPUT_OF(i / (2 * CELLS)).at[start + key + c] : 0;
    if (i == base + THREAD) queries_and_keys[i] = four;
  }
  EACH(i, STAGED * COLUMNS) {
    const float value = INPUT_OF(i / COLUMNS).at[2 * KEY_WIDTH + head * VALUE_DIM + min(first_column + i % COLUMNS, VALUE_DIM - 1)];
    if (i == base + THREAD) values[i] = value;
  }
  const int at = (first_row + THREAD) * HEADS + head;
  if (THREAD < count) gates[THREAD] = vec2(exp(InFloats(LOG_DECAY).at[at]), InFloats(STRENGTH).at[at]);
}

float sum_of(vec4 x) {
  float sum = x.x + x.y + x.z + x.w;
  UNROLL for (int step = 1; step < LANES; step *= 2) sum += subgroupShuffleXor(sum, step);
  return sum;
}

// Ahead of the walk, in which each token must wait for the one before it.
void measure(int count) {
  for (int first = 0; first < 2 * count; first += COLUMNS) {
    const int vector = first + THREAD / LANES;
    vec4 squares = vec4(0);
    UNROLL for (int j = 0; j < OWN; j++) {
      const vec4 x = queries_and_keys[min(vector, 2 * count - 1) * CELLS + j * LANES + THREAD % LANES];
      squares += x * x;
    }
    const float total = sum_of(squares) + 1e-6;
    if (vector < 2 * count && THREAD % LANES == 0) inverse_lengths[vector] = inversesqrt(vector % 2 == 0 ? total * KEY_DIM : total);
  }
}

// Four keys of a column, whose last cell may be short.
vec4 read_state(Address column, int cell) {
  if (KEY_DIM % (4 * LANES) == 0) return InVectors(column).at[cell];
  vec4 four;
  UNROLL for (int c = 0; c < 4; c++) four[c] = 4 * cell + c < KEY_DIM ? InFloats(column).at[4 * cell + c] : 0;
  return four;
}

void write_state(Address column, int cell, vec4 four) {
  if (KEY_DIM % (4 * LANES) == 0) OutCells(column).at[cell] = floatBitsToUint(four);
  else UNROLL for (int c = 0; c < 4; c++) if (4 * cell + c < KEY_DIM) Floats(column).at[4 * cell + c] = four[c];
}

#define COLUMN_IN(page) advanced(page_of(PAGES, index, page), head * VALUE_DIM + column, 4 * KEY_DIM)

void main() {
  const int index = BLOCK / (ACROSS * HEADS), head = BLOCK / ACROSS % HEADS, first_column = BLOCK % ACROSS * COLUMNS;
  if (index >= batch.span_count) return;
  const Span span = batch.sequences[index].span;
  const int lane = THREAD % LANES, column = first_column + THREAD / LANES;
  vec4 state[OWN];
  UNROLL for (int j = 0; j < OWN; j++) state[j] = span.start > 0 && column < VALUE_DIM ? read_state(COLUMN_IN(0), j * LANES + lane) : vec4(0);

  for (int first = 0; first < span.count; first += STAGED) {
    const int count = min(span.count - first, STAGED);
    barrier();
    stage(span.first_row + first, count, head, first_column);
    barrier();
    measure(count);
    barrier();
    for (int t = 0; t < count; t++) {
      const int queries = t * 2 * CELLS + lane;
      vec4 keys[OWN], recalled = vec4(0), result = vec4(0);
      UNROLL for (int j = 0; j < OWN; j++) keys[j] = queries_and_keys[queries + CELLS + j * LANES], recalled += keys[j] * state[j];
      const float unit = inverse_lengths[2 * t + 1], decay = gates[t].x;
      const float change = unit * gates[t].y * (values[t * COLUMNS + THREAD / LANES] - decay * unit * sum_of(recalled));
      UNROLL for (int j = 0; j < OWN; j++) {
        state[j] = state[j] * decay + keys[j] * change;
        result += queries_and_keys[queries + j * LANES] * state[j];
      }
      const float y = sum_of(result) * inverse_lengths[2 * t];
      const int page = first + t + 1 - (span.count - span.tentative);
      if (column < VALUE_DIM && lane == 0) OutWords(OUTPUT).at[((span.first_row + first + t) * HEADS + head) * VALUE_DIM + column] = floatBitsToUint(y);
      if (column < VALUE_DIM && page >= 0) {
        const Address later = COLUMN_IN(page);
        UNROLL for (int j = 0; j < OWN; j++) write_state(later, j * LANES + lane, state[j]);
      }
    }
  }
}
