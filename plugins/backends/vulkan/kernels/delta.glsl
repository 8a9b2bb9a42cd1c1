// `ops.GatedDelta`, token by token. The state is [head][key][value]. Four threads hold one of its
// columns in registers, and a block stages the inputs of STAGED tokens at a time.
#include "batch.glsl"

const int COLUMNS = THREADS / 4, ACROSS = CEIL_DIV(VALUE_DIM, COLUMNS), OWN = CEIL_DIV(KEY_DIM, 16);
const int KEY_WIDTH = KEY_HEADS * KEY_DIM, WIDTH = 2 * KEY_WIDTH + HEADS * VALUE_DIM;

shared vec4 queries_and_keys[STAGED * 2 * 4 * OWN];
shared float values[STAGED * COLUMNS];
shared vec2 gates[STAGED];

void stage(int first_row, int count, int head, int first_column) {
  const int key_head = TILED ? head % KEY_HEADS : head / (HEADS / KEY_HEADS);
  for (int i = THREAD; i < count * 8 * OWN; i += THREADS) {
    InFloats x = InFloats(advanced(INPUT, first_row + i / (8 * OWN), 4 * WIDTH));
    const int start = i / (4 * OWN) % 2 * KEY_WIDTH + key_head * KEY_DIM, key = i % (4 * OWN) * 4;
    vec4 four;
    UNROLL for (int c = 0; c < 4; c++) four[c] = key + c < KEY_DIM ? x.at[start + key + c] : 0;
    queries_and_keys[i] = four;
  }
  for (int i = THREAD; i < count * COLUMNS; i += THREADS)
    values[i] = InFloats(advanced(INPUT, first_row + i / COLUMNS, 4 * WIDTH)).at[2 * KEY_WIDTH + head * VALUE_DIM + min(first_column + i % COLUMNS, VALUE_DIM - 1)];
  const int at = (first_row + THREAD) * HEADS + head;
  if (THREAD < count) gates[THREAD] = vec2(exp(InFloats(LOG_DECAY).at[at]), InFloats(STRENGTH).at[at]);
}

float sum_of(vec4 x) { return quad_sum(x.x + x.y + x.z + x.w); }

#define KEY (16 * j + 4 * quarter + c)
#define EACH_KEY UNROLL for (int j = 0; j < OWN; j++) UNROLL for (int c = 0; c < 4; c++) if (KEY_DIM % 16 == 0 || KEY < KEY_DIM)
#define PLACE ((head * KEY_DIM + KEY) * VALUE_DIM + column)

void main() {
  const int index = BLOCK / (ACROSS * HEADS), head = BLOCK / ACROSS % HEADS, first_column = BLOCK % ACROSS * COLUMNS;
  if (index >= batch.span_count) return;
  const Span span = batch.sequences[index].span;
  const int quarter = THREAD % 4, column = first_column + THREAD / 4;
  vec4 state[OWN];
  UNROLL for (int j = 0; j < OWN; j++) state[j] = vec4(0);
  Floats earlier = Floats(page_of(PAGES, index, 0));
  if (span.start > 0 && column < VALUE_DIM) EACH_KEY state[j][c] = earlier.at[PLACE];

  for (int first = 0; first < span.count; first += STAGED) {
    const int count = min(span.count - first, STAGED);
    barrier();
    stage(span.first_row + first, count, head, first_column);
    barrier();
    for (int t = 0; t < count; t++) {
      const int queries = t * 8 * OWN + quarter, keys = queries + 4 * OWN;
      vec4 key_squares = vec4(0), query_squares = vec4(0), recalled = vec4(0), result = vec4(0);
      UNROLL for (int j = 0; j < OWN; j++) {
        const vec4 key = queries_and_keys[keys + 4 * j];
        key_squares += key * key, recalled += key * state[j];
      }
      const float unit = inversesqrt(sum_of(key_squares) + 1e-6), decay = gates[t].x;
      const float change = unit * gates[t].y * (values[t * COLUMNS + THREAD / 4] - decay * unit * sum_of(recalled));
      UNROLL for (int j = 0; j < OWN; j++) {
        const vec4 query = queries_and_keys[queries + 4 * j];
        state[j] = state[j] * decay + queries_and_keys[keys + 4 * j] * change;
        query_squares += query * query, result += query * state[j];
      }
      const float y = sum_of(result) * inversesqrt((sum_of(query_squares) + 1e-6) * KEY_DIM);
      const int page = first + t + 1 - (span.count - span.tentative);
      if (column < VALUE_DIM && quarter == 0) OutWords(OUTPUT).at[((span.first_row + first + t) * HEADS + head) * VALUE_DIM + column] = floatBitsToUint(y);
      if (column < VALUE_DIM && page >= 0) {
        Floats later = Floats(page_of(PAGES, index, page));
        EACH_KEY later.at[PLACE] = state[j][c];
      }
    }
  }
}
