// The graph's primitives, as row ops (row_ops.cuh).
#pragma once
#include "row_ops.cuh"

// Reads an array of shape [any, second, third, fourth] through strides.
struct View {
  int second, third, fourth;
  int first_stride, second_stride, third_stride, fourth_stride, offset;

  constexpr int at(unsigned i) const {
    return offset + i / (second * third * fourth) * first_stride + i / (third * fourth) % second * second_stride +
           i / fourth % third * third_stride + i % fourth * fourth_stride;
  }
};

enum class Operation { add, subtract, multiply, divide, maximum, minimum, less };

template <Operation O> INLINE float combine(float x, float y) {
  if constexpr (O == Operation::add) return x + y;
  if constexpr (O == Operation::subtract) return x - y;
  if constexpr (O == Operation::multiply) return x * y;
  if constexpr (O == Operation::divide) return x / y;
  if constexpr (O == Operation::maximum) return maximum(x, y);
  if constexpr (O == Operation::minimum) return x < y || x != x ? x : y;
  return x < y;
}

template <Operation O> INLINE float identity() { return O == Operation::add ? 0 : __uint_as_float(0xFF800000); }

template <int WIDTH, Function F> INLINE void unary(auto part, auto out, const float *x) {
  part.template fill<WIDTH>(out, [&](int i) { return apply<F>(x[i]); });
}

template <int WIDTH, Operation O, View X, View Y> INLINE void binary(auto part, auto out, const float *x, const float *y) {
  part.template fill<WIDTH>(out, [&](int i) { return combine<O>(x[known<X>().at(i)], y[known<Y>().at(i)]); });
}

template <int WIDTH, View X> INLINE void strided(auto part, auto out, const float *x) {
  part.template fill<WIDTH>(out, [&](int i) { return x[known<X>().at(i)]; });
}

template <int OUTER, int M, int N> INLINE void concat(auto part, auto out, const float *x, const float *y) {
  part.template fill<OUTER * (M + N)>(out, [&](int i) {
    const int outer = i / (M + N), inner = i % (M + N);
    return inner < M ? x[outer * M + inner] : y[outer * N + inner - M];
  });
}

template <Operation O, int OUTER, int SIZE, int INNER> INLINE void reduce(auto part, auto out, const float *x) {
  const float none = identity<O>();
  if constexpr (INNER == 1 && SIZE > 16) {
    part.template each_by_warp<OUTER>([&](int outer) {
      float result = none;
      spread_over_warp<SIZE>([&](int i) { result = combine<O>(result, x[outer * SIZE + i]); });
      UNROLL for (int step = 1; step < 32; step *= 2) result = combine<O>(result, __shfl_xor_sync(ALL_LANES, result, step));
      if (lane_index() == 0) out.set(outer, result);
    });
  } else {
    part.template fill<OUTER * INNER>(out, [&](int i) {
      float result = none;
      repeat<SIZE>([&](int s) { result = combine<O>(result, x[(i / INNER * SIZE + s) * INNER + i % INNER]); });
      return result;
    });
  }
}

template <int OUTER, int SIZE, int K> INLINE void top_k(auto part, auto out, const float *x) {
  part.template each_by_warp<OUTER>([&](int outer) {
    constexpr int OWN = ceil_div(SIZE, 32);
    const int lane = lane_index();
    u32 keys[OWN];  // 0 once taken
    _Pragma("unroll 32") for (int j = 0; j < OWN; j++) keys[j] = lane + 32 * j < SIZE ? max(sortable(x[outer * SIZE + lane + 32 * j]), 1u) : 0;
    _Pragma("unroll 1") for (int rank = 0; rank < K; rank++) {
      u32 best = 0, place = 0;
      _Pragma("unroll 32") for (int j = 0; j < OWN; j++)
        if (keys[j] > best) best = keys[j], place = lane + 32 * j;
      const u32 winner = __reduce_min_sync(ALL_LANES, best == __reduce_max_sync(ALL_LANES, best) ? place : SIZE);
      _Pragma("unroll 32") for (int j = 0; j < OWN; j++)
        if (winner == lane + 32 * j) keys[j] = 0;
      if (lane == 0) out.set(outer * K + rank, winner);
    }
  });
}

template <int OUTER, int SIZE, int K> INLINE void gather(auto part, auto out, const float *x, const float *at) {
  part.template fill<OUTER * K>(out, [&](int i) { return x[i / K * SIZE + as_index(at[i], SIZE)]; });
}

template <int OUTER, int SIZE, int K> INLINE void scatter(auto part, auto out, const float *x, const float *at) {
  part.template each<OUTER * SIZE>([&](int i) {
    float total = 0;
    for (int j = i / SIZE * K; j < (i / SIZE + 1) * K; j++) total += as_index(at[j], SIZE) == i % SIZE ? x[j] : 0;
    out.set(i, total);
  });
}

template <int BATCH, int M, int K, int N> INLINE void matmul(auto part, auto out, const float *x, const float *y) {
  part.template fill<BATCH * M * N>(out, [&](int i) {
    float total = 0;
    repeat<K>([&](int k) { total += x[i / N * K + k] * y[(i / (M * N) * K + k) * N + i % N]; });
    return total;
  });
}
