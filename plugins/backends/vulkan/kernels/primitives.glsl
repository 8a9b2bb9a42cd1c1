// The row ops (row_ops.glsl) of primitives, norms and lookups.
#include "functions.glsl"
#include "row_ops.glsl"
#include "strips.glsl"
#include "views.glsl"

void fill(Part part, Row y, int width, int value) { BY_THREAD(i, width) set(y, i, value); }

void map(Part part, Row y, Row x, int width, int function, View view) { SET_EACH(y, i, width, unary(function, get(x, index_in(view, i)))) }

void combine(Part part, Row y, Row a, Row b, int width, int function, View left, View right) {
  SET_EACH(y, i, width, binary(function, get(a, index_in(left, i)), get(b, index_in(right, i))))
}

void gated(Part part, Row y, Row gate, Row x, int width, int function) { SET_EACH(y, i, width, unary(function, get(gate, i)) * get(x, i)) }

// Row `other` of a value, or zeros if that is negative.
void copy_row(Part part, Row y, int width, Address value, int other) {
  BY_THREAD(i, width) set(y, i, other < 0 ? 0 : InFloats(advanced(value, other, 4 * width)).at[i]);
}

int row_before(int row) { return row == batch.sequences[span_of(row)].span.first_row ? -1 : row - 1; }

void concat(Part part, Row y, Row a, Row b, int outer, int m, int n) {
  BY_THREAD(i, outer * (m + n)) {
    const int o = i / (m + n), within = i % (m + n);
    set(y, i, within < m ? get(a, o * m + within) : get(b, o * n + within - m));
  }
}

float shared_result(int function, float x, int threads) {
  if (threads == 1) return x;
  if (function == F_add) return threads == SUBGROUP ? subgroupAdd(x) : block_sum(x);
  return threads == SUBGROUP ? subgroupMax(x) : block_max(x);
}

void reduce(Part part, Row y, Row x, int function, int outer, int size, int inner) {
  const int threads = sharing(outer * inner / part.count, size);
  BY_TEAM(i, outer * inner, threads) {
    float result = function == F_add ? 0 : -INFINITY;
    for (int s = THREAD % threads; s < size; s += threads) result = binary(function, result, get(x, (i / inner * size + s) * inner + i % inner));
    result = shared_result(function, result, threads);
    if (THREAD % threads == 0) set(y, i, result);
  }
}

void matmul(Part part, Row y, Row a, Row b, int count, int m, int k, int n) {
  const int threads = sharing(count * m * n / part.count, k);
  BY_TEAM(i, count * m * n, threads) {
    float sum = 0;
    WALK(s, k, threads, const float term = get(a, i / n * k + s) * get(b, (i / (m * n) * k + s) * n + i % n); sum += wanted ? term : 0)
    sum = shared_result(F_add, sum, threads);
    if (THREAD % threads == 0) set(y, i, sum);
  }
}

void rms_norm(Part part, Row y, Row x, Row gain, int width, int run, float epsilon) {
  const int threads = sharing(width / run / part.count, run);
  BY_TEAM(r, width / run, threads) {
    float squares = 0;
    WALK(i, run, threads, const float value = get(x, r * run + i); squares += wanted ? value * value : 0)
    const float scale = inversesqrt(shared_result(F_add, squares, threads) / run + epsilon);
    SET_BY_TEAM(y, i, r * run, run, threads, get(x, i) * scale * get(gain, i - r * run))
  }
}

// For short rows: each value counts those that beat it. `keys` has room for the part's.
void rank(Part part, Row y, Row x, int keys, int outer, int size, int k) {
  const int first = part.index * (outer * size / part.count);
  BY_THREAD(i, outer * size) room[keys + i - first] = uintBitsToFloat(sortable(get(x, i)));
  barrier();
  BY_THREAD(i, outer * size) {
    const int own = i % size, start = keys + i - own - first;
    const uint key = floatBitsToUint(room[start + own]);
    int better = 0;
    for (int j = 0; j < size; j++) better += int(floatBitsToUint(room[start + j]) > key - uint(j < own));
    if (better < k) set(y, i / size * k + better, own);
  }
}

// For long rows, in k rounds over each of `chunks` chunks. Indices count from the start of the row,
// and are -1 where a chunk has too few.
void select_best(Part part, Row y, Row x, int outer, int size, int chunks, int k) {
  BY_BLOCK(c, outer * chunks) {
    const int length = CEIL_DIV(size, chunks), first = c % chunks * length, end = min(first + length, size);
    uint last_key = ~0u, last = 0;
    for (int round = 0; round < k; round++) {
      uint best_key = 0, best = ~0u;
      for (int i = first + THREAD; i < end; i += THREADS) {
        const uint key = min(sortable(get(x, c / chunks * size + i)), ~1u);
        if ((key < last_key || key == last_key && uint(i) > last) && (key > best_key || best == ~0u)) best_key = key, best = uint(i);
      }
      last_key = block_max(best_key), last = block_min(best_key == last_key ? best : ~0u);
      if (THREAD == 0) set(y, c * k + round, int(last));
    }
  }
}

// With `gaps`, a negative index gives the least of all values.
void gather(Part part, Row y, Row x, Row indices, int outer, int size, int k, bool gaps) {
  BY_THREAD(i, outer * k) set(y, i, gaps && get(indices, i) < 0 ? -INFINITY : get(x, i / k * size + as_index(get(indices, i), size)));
}

void scatter(Part part, Row y, Row x, Row indices, int outer, int size, int k) {
  BY_THREAD(i, outer * size) {
    float sum = 0;
    for (int j = i / size * k; j < (i / size + 1) * k; j++) sum += as_index(get(indices, j), size) == i % size ? get(x, j) : 0;
    set(y, i, sum);
  }
}

// A negative token stands for one that the step before sampled.
int token_of(int row, Address sampled, int limit) {
  const int token = batch_word(batch.tokens_at + row);
  return clamp(token < 0 ? InInts(sampled).at[-1 - token] : token, 0, limit - 1);
}

void look_up(Part part, Row y, int width, Layout f, Address table, int index) {
  const Address strip = advanced(table, index / STRIP_ROWS, 4 * f.strip_words);
  BY_THREAD(unit, f.units) {
    const Unit u = load_unit(f, strip, uint(index % STRIP_ROWS), uint(unit));
    UNROLL for (int j = 0; j < UNIT / 4; j++) {
      const vec4 x = values_of(f, u, j);
      UNROLL for (int c = 0; c < 4; c++)
        if (width % UNIT == 0 || unit * UNIT + 4 * j + c < width) set(y, unit * UNIT + 4 * j + c, x[c]);
    }
  }
}
