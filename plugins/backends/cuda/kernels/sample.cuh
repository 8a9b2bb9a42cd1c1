// Samples a token from each row of logits, by the same rules as the engine's own sampler.
//
// `summarize` reads all logits once, a warp for each chunk. `sample_token` then has one block for a row,
// and looks only into the chunks whose best logit could matter.
#pragma once
#include "batch.cuh"

constexpr int CHUNK = 256;
constexpr int NO_TOKEN = -1;  // the best logit is not a finite number

struct alignas(16) Summary {
  float best, weight;  // the weight of the chunk, if its best logit weighs 1
  int token, unused;
};

struct Bias {
  int token;
  float amount;
};

template <int WIDTH> INLINE void load_chunk(float (&x)[CHUNK / 32], const float *logits, int chunk) {
  UNROLL for (int j = 0; j < CHUNK / 32; j++) {
    const int token = chunk * CHUNK + 32 * j + lane_index();
    x[j] = token < WIDTH ? logits[token] : __uint_as_float(0xFF800000);
  }
}

INLINE float weight_of(float logit, float best, const RowSampling &rules) {
  return logit > NOTHING ? expf((logit - best) * rules.inverse_temperature) : 0;
}

template <int WIDTH> INLINE void summarize(int block, const Batch &batch, float *all_logits, Summary *summaries) {
  constexpr int CHUNKS = ceil_div(WIDTH, CHUNK), BLOCKS = ceil_div(CHUNKS, WARPS);
  const int row = block / BLOCKS, chunk = block % BLOCKS * WARPS + warp_index(), lane = lane_index();
  const RowSampling rules = batch.sampling[row];
  let_next_start();
  wait_for_previous();
  if (row >= batch.outputs || chunk >= CHUNKS) return;
  float *logits = all_logits + u64(row) * WIDTH, x[CHUNK / 32];
  for (int i = lane; i < rules.biases; i += 32)
    if (const Bias bias = reinterpret_cast<const Bias *>(batch.words(rules.biases_at))[i]; bias.token / CHUNK == chunk) logits[bias.token] += bias.amount;
  __syncwarp();
  if (rules.mask_at)
    for (int token = chunk * CHUNK + lane; token < min((chunk + 1) * CHUNK, WIDTH); token += 32)
      if (!(batch.words(rules.mask_at)[token / 32] >> lane & 1)) logits[token] = __uint_as_float(0xFF800000);
  load_chunk<WIDTH>(x, logits, chunk);
  float best = __uint_as_float(0xFF800000), weight = 0;
  UNROLL for (int j = 0; j < CHUNK / 32; j++) best = x[j] == x[j] ? fmaxf(best, x[j]) : __uint_as_float(0x7F800000);
  best = warp_max(best);
  u32 place = CHUNK;
  UNROLL for (int j = CHUNK / 32 - 1; j >= 0; j--) place = x[j] == best ? 32 * j + lane : place, weight += weight_of(x[j], best, rules);
  const Summary summary{best, warp_sum(weight), int(chunk * CHUNK + __reduce_min_sync(ALL_LANES, place))};
  if (lane == 0) summaries[row * CHUNKS + chunk] = summary;
}

// Weights are whole multiples of 2 ^ -40, so that their sums do not depend on the order of adding.
INLINE u64 fixed(float weight) { return u64(weight * 0x1p40f); }

// Of `count` amounts, the first at which the running sum passes `point`, or `count`. What is left
// of `point` there is kept in it. For one whole warp.
INLINE int locate(const u64 *amounts, int count, u64 &point) {
  for (int first = 0; first < count; first += 32) {
    const u64 own = first + lane_index() < count ? amounts[first + lane_index()] : 0;
    u64 sum = own;
    UNROLL for (int step = 1; step < 32; step *= 2)
      if (const u64 lower = __shfl_sync(ALL_LANES, sum, lane_index() - step); lane_index() >= step) sum += lower;
    if (const u32 passed = __ballot_sync(ALL_LANES, sum > point)) {
      point -= __shfl_sync(ALL_LANES, sum - own, __ffs(passed) - 1);
      return first + __ffs(passed) - 1;
    }
    point -= __shfl_sync(ALL_LANES, sum, 31);
  }
  return count;
}

INLINE u64 warp_total(u64 x) {
  UNROLL for (int step = 1; step < 32; step *= 2) x += __shfl_xor_sync(ALL_LANES, x, step);
  return x;
}

// The largest key (`sortable`) at which the logits that `visit` shows, from the top down, amount to
// more than `point`; or 0. It is found a byte at a time.
INLINE u32 threshold(u64 *bins, u64 point, auto visit, auto amount_of) {
  u32 found = 0;
  for (int shift = 24; shift >= 0; shift -= 8) {
    __syncthreads();
    spread<256>([&](int i) { bins[i] = 0; });
    __syncthreads();
    visit([&](float logit) {
      if (const u32 key = sortable(logit); (key ^ found) >> shift < 256) atomicAdd(&bins[255 - (key >> shift & 255)], amount_of(logit));
    });
    __syncthreads();
    const int bin = locate(bins, 256, point);
    if (bin == 256) return 0;
    found |= u32(255 - bin) << shift;
  }
  return found;
}

// `sampled` stays on the device for the next step, and `reported` is in the host's memory.
template <int WIDTH>
INLINE void sample_token(int row, const Batch &batch, const float *all_logits, const Summary *all_summaries, int *sampled, int *reported) {
  constexpr int CHUNKS = ceil_div(WIDTH, CHUNK);
  u64 *bins = reinterpret_cast<u64 *>(shared_memory()), *weights = bins + 256;
  Summary *summaries = reinterpret_cast<Summary *>(weights + round_up(CHUNKS, 2));
  const RowSampling rules = batch.sampling[row];
  const int lane = lane_index();
  wait_for_previous();
  if (row >= batch.outputs) return;
  const float *logits = all_logits + u64(row) * WIDTH;
  const auto report = [&](int token) {
    if (threadIdx.x == 0) sampled[row] = reported[row] = token;
  };
  spread<CHUNKS>([&](int c) { summaries[c] = all_summaries[row * CHUNKS + c]; });
  __syncthreads();
  float own_best = __uint_as_float(0xFF800000);
  u32 own_token = 0;
  for (int c = lane; c < CHUNKS; c += 32)
    if (summaries[c].best > own_best) own_best = summaries[c].best, own_token = summaries[c].token;
  const float best = warp_max(own_best);
  if (!(fabsf(best) < 3e38f)) return report(NO_TOKEN);
  if (rules.inverse_temperature == 0) return report(__reduce_min_sync(ALL_LANES, own_best == best ? own_token : WIDTH));

  u32 lowest = 0;  // the key of the least logit that is still a candidate
  const auto weigh = [&](float logit) { return fixed(weight_of(logit, best, rules)); };
  const auto each_chunk = [&](auto f) {
    for (int first = 0; first < CHUNKS; first += THREADS) {
      const auto chunk_of = [&](int l) { return first + l * WARPS + warp_index(); };
      u32 wanted = __ballot_sync(ALL_LANES, chunk_of(lane) < CHUNKS && sortable(summaries[chunk_of(lane)].best) >= lowest);
      for (; wanted; wanted &= wanted - 1) {
        float x[CHUNK / 32];
        load_chunk<WIDTH>(x, logits, chunk_of(__ffs(wanted) - 1));
        f(chunk_of(__ffs(wanted) - 1), x);
      }
    }
  };
  const auto bests = [&](auto f) { spread<CHUNKS>([&](int c) { f(summaries[c].best); }); };
  const auto candidates = [&](auto f) {
    each_chunk([&](int, float (&x)[CHUNK / 32]) {
      UNROLL for (int j = 0; j < CHUNK / 32; j++)
        if (sortable(x[j]) >= lowest) f(x[j]);
    });
  };
  // The chunks' best logits give a bound that few others pass.
  const auto narrow = [&](u64 point, auto amount_of) {
    if (!lowest) lowest = threshold(bins, point, bests, amount_of);
    lowest = max(lowest, threshold(bins, point, candidates, amount_of));
  };
  const auto kept_weight = [&](float logit, float floor) {
    return sortable(logit) >= lowest && weight_of(logit, best, rules) >= floor ? weigh(logit) : 0;
  };
  const auto weigh_chunks = [&](float floor) {
    __syncthreads();
    spread<CHUNKS>([&](int c) { weights[c] = lowest ? 0 : fixed(summaries[c].weight * weight_of(summaries[c].best, best, rules)); });
    __syncthreads();
    if (lowest)
      each_chunk([&](int chunk, float (&x)[CHUNK / 32]) {
        u64 sum = 0;
        UNROLL for (int j = 0; j < CHUNK / 32; j++) sum += kept_weight(x[j], floor);
        if (sum = warp_total(sum); lane == 0) weights[chunk] = sum;
      });
    __syncthreads();
    u64 sum = 0;
    for (int c = lane; c < CHUNKS; c += 32) sum += weights[c];
    return warp_total(sum);
  };
  const auto share_of = [](u64 total, float share) { return min(u64(double(total) * share), total - 1); };

  if (rules.top_k) narrow(rules.top_k - 1, [](float) { return u64(1); });
  if (rules.top_p < 1) narrow(max(share_of(weigh_chunks(0), rules.top_p), u64(1)) - 1, weigh);
  if (rules.min_p > 0) lowest = max(lowest, sortable(best + (logf(rules.min_p) - 0.01f) / rules.inverse_temperature));
  u64 point = share_of(weigh_chunks(rules.min_p), rules.fraction);
  const int chunk = locate(weights, CHUNKS, point);
  spread<CHUNK>([&](int i) { bins[i] = chunk * CHUNK + i < WIDTH ? kept_weight(logits[chunk * CHUNK + i], rules.min_p) : 0; });
  __syncthreads();
  // A summary's weight was rounded differently, so the point may lie just past the chunk's end.
  const int place = locate(bins, CHUNK, point);
  report(place < CHUNK ? chunk * CHUNK + place : summaries[chunk].token);
}
