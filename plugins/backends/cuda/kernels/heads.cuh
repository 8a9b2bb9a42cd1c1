// The row ops (row_ops.cuh) around attention: RoPE, writing entries and queries (entry.cuh), and
// merging partial results. A warp holds a head in registers, value i in lane i % 32.
#pragma once
#include "entry.cuh"
#include "row_ops.cuh"

struct Rotary {
  int pairs, start, shift;  // no pairs: no rotation
  bool adjacent, has_axes;
};

template <Rotary R> struct Rotation {
  const float *frequencies;  // followed by each pair's axis, if it has axes
  float magnitude;
  int position;
  const float *offsets;  // of the position, on each axis

  INLINE float position_of(int pair) const {
    if constexpr (!R.has_axes) return position + R.shift;
    const float axis = frequencies[R.pairs + pair], first = offsets[0], second = offsets[1], third = offsets[2];
    return position + R.shift + (axis == 0 ? first : axis == 1 ? second : third);
  }

  INLINE float operator()(const float *head, int i) const {
    const int within = i - R.start;
    if (within < 0 || within >= 2 * R.pairs) return head[i];
    const bool second = R.adjacent ? within % 2 : within >= R.pairs;
    const int apart = R.adjacent ? 1 : R.pairs, pair = R.adjacent ? within / 2 : within - second * R.pairs;
    // The fast sine is only exact near zero, so take off whole turns, with 2 pi in two floats.
    const float angle = __fmul_rn(position_of(pair), frequencies[pair]), turns = rintf(angle * 0.15915494309f);
    const float near = fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831854820251465f, angle));
    return magnitude * (head[i] * __cosf(near) + (second ? head[i - apart] : -head[i + apart]) * __sinf(near));
  }
};

template <int WIDTH, int DIM> INLINE void rope(auto part, auto out, const float *x, auto rotation) {
  part.template fill<WIDTH>(out, [&](int i) { return rotation(x + i / DIM * DIM, i % DIM); });
}

template <int DIM> struct Head {
  static constexpr int OWN = most(1, ceil_div(DIM, 32));
  float values[OWN];

  template <class F> INLINE void each(F f) {
    UNROLL for (int j = 0; j < OWN; j++) f(32 * j + lane_index(), values[j]);
  }

  template <class F> INLINE void fill(F value_at) {
    each([&](int i, float &x) { x = i < DIM ? value_at(i) : 0; });
  }

  // Orthogonal and its own inverse, on the largest blocks whose size is a power of two.
  INLINE void hadamard() {
    constexpr int BLOCK = DIM & -DIM;
    UNROLL for (int step = 1; step < least(BLOCK, 32); step *= 2)
      each([&](int i, float &x) { x = __shfl_xor_sync(ALL_LANES, x, step) + (i & step ? -x : x); });
    UNROLL for (int step = 1; step < BLOCK / 32; step *= 2)
      UNROLL for (int j = 0; j < OWN; j++)
        if (!(j & step)) {
          const float x = values[j], y = values[j + step];
          values[j] = x + y, values[j + step] = x - y;
        }
    each([&](int, float &x) { x *= rsqrtf(BLOCK); });
  }

  // Writes BYTES bytes, and returns their scale, which a bfloat16 holds exactly.
  template <int BITS, int BYTES> INLINE float encode(u8 *to) {
    constexpr int COUNT = BYTES * 8 / BITS;
    for (int at = OWN * 4 * BITS + lane_index(); at < BYTES; at += 32) to[at] = 0;
    if constexpr (BITS == 16) {
      each([&](int i, float &x) { if (i < COUNT) reinterpret_cast<u16 *>(to)[i] = pair_f16(x, 0); });
      return 1;
    }
    hadamard();
    float peak = 1e-30f, squares = 0;
    each([&](int, float &x) { peak = fmaxf(peak, fabsf(x)), squares += x * x; });
    peak = warp_max(peak), squares = warp_sum(squares);
    if constexpr (BITS == 8) {
      const float scale = __uint_as_float((__float_as_uint(peak / 127) + 0xFFFF) & 0xFFFF0000), inverse = 1 / scale;
      each([&](int i, float &x) { if (i < COUNT) to[i] = int(rintf(x * inverse)); });
      return squares == squares ? scale : squares;
    }
    // Clipping the largest values spaces the rest more finely. Keep the ratio that fits best.
    const auto level = [](float x, float inverse) { return fminf(fmaxf(floorf(x * inverse), -8), 7) + 0.5f; };
    float best_fit = -1, best_inverse = 0, best_along = 0;
    UNROLL for (int attempt = 0; attempt < 6; attempt++) {
      const float inverse = __fdividef(7.5f, peak * (1 - 0.06f * attempt));
      float along = 0, size = 0;
      each([&](int i, float &x) { if (const float l = level(x, inverse); i < DIM) along += l * x, size += l * l; });
      along = warp_sum(along);
      if (const float fit = __fdividef(along * along, warp_sum(size)); fit > best_fit) best_fit = fit, best_inverse = inverse, best_along = along;
    }
    each([&](int i, float &x) {
      const int code = level(x, best_inverse) + 7.5f, next = __shfl_xor_sync(ALL_LANES, code, 1);
      if (i % 2 == 0 && i < COUNT) to[i / 2] = code | next << 4;
    });
    // This scale keeps the head's component along itself, so that errors average out over tokens.
    return from_bf16(pair_bf16(squares / fmaxf(best_along, 1e-30f), 0));
  }
};

// Where a token's entry goes, in the first head. Null if it writes none.
struct Slot {
  u8 *entry;
  u16 *scales;
  int position;
};

template <Cache C> INLINE Slot slot_of(const Batch &batch, int row, Pages pages) {
  const Span &span = batch.spans[batch.span_of(row)];
  const int position = span.start + row - span.first_row, entry = position / C.every;
  if ((position + 1) % C.every) return {};
  u8 *page = pages[pages.table(batch, span)[entry / PAGE_ENTRIES]];
  return {page + entry % PAGE_ENTRIES * C.entry_bytes(), reinterpret_cast<u16 *>(page + C.scales_at()) + entry % PAGE_ENTRIES * 2, position};
}

// Encodes the key's own part (`value` false) or the value's, from a key or query `head`.
template <Cache C> INLINE float encode_part(bool value, u8 *to_value, u8 *to_key, const float *head, const float *own_value, auto rotation) {
  if (value) {
    Head<C.value_dim> values;
    values.fill([&](int i) { return C.latent ? rotation(head, i) : own_value[i]; });
    return C.value_dim ? values.template encode<C.value_bits, C.value_bytes()>(to_value) : 0;
  }
  Head<C.own_key_dim()> keys;
  keys.fill([&](int i) { return rotation(head, C.key_dim - C.own_key_dim() + i); });
  return C.own_key_dim() ? keys.template encode<C.key_bits, C.key_bytes()>(to_key) : 0;
}

template <Cache C> INLINE void store(auto part, Slot slot, const float *keys, const float *values, auto rotation) {
  if (!slot.entry) return;
  part.template each_by_warp<2 * C.heads>([&](int task) {
    const int head = task / 2;
    u8 *entry = slot.entry + head * C.head_bytes();
    const float scale = encode_part<C>(task % 2, entry, entry + C.value_bytes(), keys + head * C.key_dim, values + head * C.value_dim, rotation);
    if (C.quantized() && lane_index() == 0) slot.scales[head * C.head_bytes() / 2 + task % 2] = __float_as_uint(scale) >> 16;
  });
}

template <Cache C, int HEADS> INLINE void encode_queries(auto part, u8 *queries, int row, const float *x, float factor, auto rotation) {
  constexpr int PIECES = 1 + C.latent;
  part.template each_by_warp<PIECES * HEADS>([&](int task) {
    u8 *query = queries + (u64(row) * HEADS + task / PIECES) * C.query_bytes();
    const float scale = encode_part<C>(task % PIECES, query, query + C.scored_bytes() - C.key_bytes(), x + task / PIECES * C.key_dim, nullptr, rotation);
    if (lane_index() == 0) reinterpret_cast<float *>(query + C.scored_bytes())[task % PIECES] = scale * factor;
  });
}

// Where a token's queries are in the split-KV work list.
struct Claim {
  const int *first_item;  // of the span's tiles
  int first_query;
};

template <SplitKV D> INLINE Claim claim_of(const Batch &batch, int row, int list) {
  const Work &work = Work::of(batch, list);
  const int span = batch.span_of(row), first_query = (row - batch.spans[span].first_row) * D.stride;
  return {work.first_item + work.first_tile[span], first_query};
}

// With few heads in a part, a team of warps shares one. Each leaves a partial in `scratch`, and then
// joins some values of all of them. A warp asks for several items at once, to wait for memory less often.
template <Cache C, SplitKV D, bool LOG_TOTAL, int PARTS>
INLINE void merge(Part<PARTS> part, auto out, Claim claim, const float *partials, float *scratch) {
  constexpr int HEADS = C.heads * D.share / PARTS, TEAM = most(1, WARPS / HEADS), DIM = C.padded_dim(), FLOATS = C.partial_floats();
  constexpr int QUADS = ceil_div(DIM, 128), TOGETHER = TEAM == 1 ? 2 : least(most(18 / QUADS, 1), 9);
  const int lane = lane_index(), member = warp_index() % TEAM;
  float *own_partial = scratch + warp_index() * FLOATS, *team = own_partial - member * FLOATS;
  const auto meet = [] { TEAM > 1 ? __syncthreads() : __syncwarp(); };
  _Pragma("unroll 1") for (int first = 0; first < HEADS; first += WARPS / TEAM) {
    const int own = first + warp_index() / TEAM, head = part.index * HEADS + own, query = claim.first_query + head % D.share;
    const bool works = own < HEADS && warp_index() < WARPS / TEAM * TEAM;
    const int begin = works ? claim.first_item[query / D.tile] : 0, end = works ? claim.first_item[query / D.tile + 1] : 0;
    float peak = NOTHING, total = 0;
    float4 mixed[QUADS] = {};
    _Pragma("unroll 1") for (int item = begin + member; item < end; item += TOGETHER * TEAM) {
      float log_weights[TOGETHER], higher = peak;
      float4 values[TOGETHER][QUADS];
      UNROLL for (int n = 0; n < TOGETHER; n++) {
        const bool exists = item + n * TEAM < end;
        const float *partial = partials + ((u64(item + n * TEAM) * C.heads + head / D.share) * D.tile + query % D.tile) * FLOATS;
        log_weights[n] = exists ? partial[DIM] : 2 * NOTHING;
        UNROLL for (int q = 0; q < QUADS; q++) values[n][q] = exists ? reinterpret_cast<const float4 *>(partial)[least(32 * q + lane, DIM / 4 - 1)] : float4{};
      }
      UNROLL for (int n = 0; n < TOGETHER; n++) higher = fmaxf(higher, log_weights[n]);
      const float kept = fast_exp2(peak - higher);
      peak = higher, total *= kept;
      UNROLL for (int q = 0; q < QUADS; q++) mixed[q] = {mixed[q].x * kept, mixed[q].y * kept, mixed[q].z * kept, mixed[q].w * kept};
      UNROLL for (int n = 0; n < TOGETHER; n++) {
        const float weight = fast_exp2(log_weights[n] - peak);
        total += weight;
        UNROLL for (int q = 0; q < QUADS; q++) add_scaled(mixed[q], weight, values[n][q]);
      }
    }
    if (first) meet();
    UNROLL for (int q = 0; q < QUADS; q++)
      if (32 * q + lane < DIM / 4) reinterpret_cast<float4 *>(own_partial)[32 * q + lane] = mixed[q];
    if (lane == 0) own_partial[DIM] = peak, own_partial[DIM + 1] = total;
    meet();
    if constexpr (TEAM > 1) {
      if (works) {
        const float *other = team + least(lane, TEAM - 1) * FLOATS;
        peak = warp_max(other[DIM]);
        const float weight = lane < TEAM ? fast_exp2(other[DIM] - peak) : 0;
        total = warp_sum(weight * other[DIM + 1]);
        for (int done = 32 * member; done < DIM; done += 32 * TEAM) {
          float sum = 0;
          UNROLL for (int m = 0; m < TEAM; m++) sum += __shfl_sync(ALL_LANES, weight, m) * team[m * FLOATS + least(done + lane, DIM - 1)];
          if (done + lane < DIM) team[done + lane] = sum;
        }
      }
      meet();
    }
    if (member || !works) continue;
    const float inverse = total > 0 ? fast_inverse(total) : total, log_total = total > 0 ? peak + __log2f(total) : NOTHING;
    Head<C.value_dim> joined;
    joined.fill([&](int i) { return team[i] * inverse; });
    if constexpr (C.quantized()) joined.hadamard();
    joined.each([&](int i, float &x) { if (i < C.value_dim) out.set(head * (C.value_dim + LOG_TOTAL) + i, x); });
    if (LOG_TOTAL && lane == 0) out.set(head * (C.value_dim + 1) + C.value_dim, log_total > NOTHING ? log_total * 0.69314718056f : NOTHING);
  }
}
