// Ranking and reducing arrays that are too long for one warp, such as a vocabulary's logits.
#pragma once
#include "primitives.cuh"

// Larger for a larger value, or for an equal one that comes earlier. Never 0.
INLINE u64 rank_key(float value, int index) { return u64(sortable(value)) << 32 | ~u32(index); }
INLINE int index_of(u64 key) { return ~u32(key); }

// The COUNT largest keys so far, among others, in shared memory. The whole block works on it.
template <int COUNT, int ROOM> struct Ranking {
  u64 keys[ROOM];
  u64 bar;  // a key must be above it to matter
  int held;

  INLINE void clear(u64 new_bar = 0) {
    __syncthreads();
    if (threadIdx.x == 0) held = 0, bar = new_bar;
    __syncthreads();
  }

  // Leaves the COUNT largest, largest first, and zeros for those that are missing.
  INLINE void sort() {
    __syncthreads();
    const int count = held;
    int length = 1;
    while (length < count) length *= 2;
    for (int i = count + threadIdx.x; i < most(length, COUNT); i += THREADS) keys[i] = 0;
    for (int size = 2; size <= length; size *= 2)
      for (int apart = size / 2; apart; apart /= 2) {
        __syncthreads();
        for (int pair = threadIdx.x; pair < length / 2; pair += THREADS) {
          const int i = 2 * pair - (pair & (apart - 1));
          const u64 x = keys[i], y = keys[i + apart];
          if ((x < y) == !(i & size)) keys[i] = y, keys[i + apart] = x;
        }
      }
    __syncthreads();
    if (threadIdx.x == 0 && count >= COUNT) held = COUNT, bar = keys[COUNT - 1];
    __syncthreads();
  }

  template <int MORE> INLINE void make_room() {
    static_assert(ROOM >= COUNT + MORE);
    __syncthreads();
    const bool full = held + MORE > ROOM;
    __syncthreads();
    if (full) sort();
  }

  INLINE void offer(u64 key) {
    if (key > bar) keys[atomicAdd(&held, 1)] = key;
  }

  INLINE void rank(int count, auto key_at) {
    constexpr int OWN = 4;
    for (int first = 0; first < count; first += OWN * THREADS) {
      u64 own[OWN];
      UNROLL for (int j = 0, i = first + threadIdx.x; j < OWN; j++, i += THREADS) own[j] = i < count ? key_at(i) : 0;
      make_room<OWN * THREADS>();
      UNROLL for (int j = 0; j < OWN; j++) offer(own[j]);
    }
    sort();
  }

  INLINE void write_indices(float *to) const {
    spread<COUNT>([&](int i) { to[i] = keys[i] ? float(index_of(keys[i])) : -1; });
  }
};

// A warp joins value_of(x[i], i) over one chunk of one of the arrays.
template <int SIZE, int CHUNK, class T>
INLINE void join_chunks(int block, int arrays, const float *x, T *out, T none, auto value_of, auto join) {
  constexpr int CHUNKS = ceil_div(SIZE, CHUNK);
  const int chunk = block * WARPS + warp_index(), first = chunk % CHUNKS * CHUNK + lane_index();
  let_next_start();
  wait_for_previous();
  if (chunk >= arrays * CHUNKS) return;
  x += u64(chunk / CHUNKS) * SIZE;
  T result = none;
  _Pragma("unroll 8") for (int i = first; i < first + CHUNK; i += 32) result = join(result, i < SIZE ? value_of(x[i], i) : none);
  UNROLL for (int step = 1; step < 32; step *= 2) result = join(result, __shfl_xor_sync(ALL_LANES, result, step));
  if (lane_index() == 0) out[chunk] = result;
}

template <Operation O, int SIZE, int CHUNK> INLINE void reduce_chunks(int block, int arrays, const float *x, float *out) {
  join_chunks<SIZE, CHUNK>(block, arrays, x, out, identity<O>(), [](float v, int) { return v; }, [](float a, float b) { return combine<O>(a, b); });
}

template <int SIZE, int CHUNK> INLINE void best_of_chunks(int block, int arrays, const float *x, u64 *bests) {
  join_chunks<SIZE, CHUNK>(block, arrays, x, bests, 0ull, [](float v, int i) { return rank_key(v, i); }, [](u64 a, u64 b) { return a > b ? a : b; });
}

// A block takes one array. Its K largest values lie in the K chunks whose best are largest.
template <int SIZE, int CHUNK, int K, int ROOM>
INLINE void wide_top_k(int array, int arrays, const float *x, const u64 *bests, float *out) {
  constexpr int CHUNKS = ceil_div(SIZE, CHUNK), SEARCHED = least(K, CHUNKS);
  auto &ranking = *reinterpret_cast<Ranking<K, ROOM> *>(shared_memory());
  int *starts = reinterpret_cast<int *>(&ranking + 1);
  ranking.clear();
  wait_for_previous();
  let_next_start();
  if (array >= arrays) return;
  ranking.rank(CHUNKS, [&](int chunk) { return bests[u64(array) * CHUNKS + chunk]; });
  if constexpr (K > 1) {
    spread<SEARCHED>([&](int i) { starts[i] = index_of(ranking.keys[i]) / CHUNK * CHUNK; });
    ranking.clear(K <= CHUNKS ? ranking.keys[K - 1] - 1 : 0);
    ranking.rank(SEARCHED * CHUNK, [&](int place) {
      const int i = starts[place / CHUNK] + place % CHUNK;
      return i < SIZE ? rank_key(x[u64(array) * SIZE + i], i) : 0;
    });
  }
  ranking.write_indices(out + u64(array) * K);
}
