// Samples a token by the rules of `RowSampling`. A block has one row, and looks only into the chunks whose
// best logit (summarize.glsl) could matter.
//
// Weights are whole multiples of 2 ^ -40, so that their sums do not depend on the order of adding.
#include "sampling.glsl"
#include "reductions.glsl"

const int BINS = CEIL_DIV(MOST(CHUNKS, CHUNK), 32) * 32;

shared float bests[CHUNKS];
shared uint low_words[BINS], high_words[BINS];
shared uint64_t sums_of_32[BINS / 32];

RowSampling rules;
float best;
uint lowest = 0;  // the key of the least logit that is still a candidate

#define EACH_OPEN_CHUNK(c) for (int c = SUBGROUP_INDEX; c < CHUNKS; c += SUBGROUPS) if (sortable(bests[c]) >= lowest)
#define EACH_TOKEN(token, c) for (int token = c * CHUNK + LANE; token < min((c + 1) * CHUNK, WIDTH); token += SUBGROUP)

float logit_of(int token) { return InFloats(advanced(ADJUSTED, BLOCK, 4 * WIDTH)).at[token]; }
uvec4 summary_of(int chunk) { return InCells(SUMMARIES).at[BLOCK * CHUNKS + chunk]; }
float weight_of(float logit) { return logit > NOTHING ? exp((logit - best) * rules.inverse_temperature) : 0; }
uint64_t whole(float weight) { return uint64_t(weight * 1099511627776.0); }
uint64_t bin(int i) { return packUint2x32(uvec2(low_words[i], high_words[i])); }

uint64_t kept_weight(int token, float least) {
  const float logit = logit_of(token), weight = weight_of(logit);
  return sortable(logit) >= lowest && weight >= least ? whole(weight) : 0ul;
}

void clear_bins() {
  barrier();
  EACH(i, BINS) low_words[i] = high_words[i] = 0;
  barrier();
}

void add_to_bin(int i, uint64_t amount) {
  const uvec2 words = unpackUint2x32(amount);
  const uint high = words.y + uint(atomicAdd(low_words[i], words.x) > ~words.x);
  if (high > 0) atomicAdd(high_words[i], high);
}

uint64_t sum_bins() {
  barrier();
  EACH(i, BINS / 32) {
    uint64_t sum = 0;
    for (int j = 0; j < 32; j++) sum += bin(32 * i + j);
    sums_of_32[i] = sum;
  }
  barrier();
  uint64_t total = 0;
  for (int i = 0; i < BINS / 32; i++) total += sums_of_32[i];
  return total;
}

// After `sum_bins`: the first bin at which the running sum passes `point`, which keeps the rest.
int locate(inout uint64_t point) {
  int i = 0;
  for (; i < BINS - 32 && sums_of_32[i / 32] <= point; i += 32) point -= sums_of_32[i / 32];
  for (; i < BINS - 1 && bin(i) <= point; i++) point -= bin(i);
  return i;
}

uint64_t share_of(uint64_t total, float share) {
  const uint64_t parts = uint64_t(share * 16777216.0);
  return min((total >> 24) * parts + ((total & 0xFFFFFFul) * parts >> 24), total - 1);
}

void tally(float logit, uint found, int shift, bool by_weight) {
  const uint key = sortable(logit);
  if (key >= lowest && (key ^ found) >> shift < 256) add_to_bin(255 - int(key >> shift & 255), by_weight ? whole(weight_of(logit)) : 1ul);
}

// Raises `lowest` to the largest key from which the logits amount to more than `point`, finding it
// a byte at a time. The chunks' best logits first give a bound that few others pass.
void narrow(uint64_t point, bool by_weight) {
  for (int pass = lowest == 0 ? 0 : 1; pass < 2; pass++) {
    uint found = 0;
    uint64_t left = point;
    bool enough = true;
    for (int shift = 24; shift >= 0 && enough; shift -= 8) {
      clear_bins();
      if (pass == 0) EACH(c, CHUNKS) tally(bests[c], found, shift, by_weight);
      else EACH_OPEN_CHUNK(c) EACH_TOKEN(token, c) tally(logit_of(token), found, shift, by_weight);
      enough = sum_bins() > left;
      found |= uint(255 - locate(left)) << shift;
    }
    if (enough) lowest = max(lowest, found);
  }
}

uint64_t weigh_chunks(float least) {
  clear_bins();
  if (lowest == 0) EACH(c, CHUNKS) add_to_bin(c, whole(uintBitsToFloat(summary_of(c).z) * weight_of(bests[c])));
  else EACH_OPEN_CHUNK(c) {
    uint64_t sum = 0;
    EACH_TOKEN(token, c) sum += kept_weight(token, least);
    add_to_bin(c, sum);
  }
  return sum_bins();
}

int sample_token() {
  for (int rule = 0; rule < 2; rule++)
    if (rule == 0 ? rules.top_k > 0 : rules.top_p < 1)
      narrow(rule == 0 ? uint64_t(rules.top_k - 1) : max(share_of(weigh_chunks(0), rules.top_p), 1ul) - 1, rule == 1);
  if (rules.min_p > 0) lowest = max(lowest, sortable(best + (log(rules.min_p) - 0.01) / rules.inverse_temperature));
  uint64_t point = share_of(weigh_chunks(rules.min_p), rules.fraction);
  const int chunk = min(locate(point), CHUNKS - 1);
  clear_bins();
  EACH(i, min(CHUNK, WIDTH - chunk * CHUNK)) add_to_bin(i, kept_weight(chunk * CHUNK + i, rules.min_p));
  // A summary's weight was rounded differently, so the point may lie just past the chunk's end.
  return sum_bins() > point ? chunk * CHUNK + locate(point) : int(summary_of(chunk).y);
}

void main() {
  if (BLOCK >= sampling.outputs) return;
  rules = sampling.rows[BLOCK];
  // By keys, since a driver may assume that arithmetic on floats never gives an infinity.
  uint own_key = 0, own_token = ~0u;
  EACH(c, CHUNKS) {
    const uvec4 summary = summary_of(c);
    bests[c] = uintBitsToFloat(summary.x);
    const uint key = sortable(summary.x);
    if (key > own_key) own_key = key, own_token = summary.y;
  }
  const uint best_key = block_max(own_key);
  best = from_key(best_key);
  int token = int(block_min(own_key == best_key ? own_token : ~0u));
  if (best_key >= sortable(0x7F800000u) || best_key <= sortable(MINUS_INFINITY)) token = -1;
  else if (rules.inverse_temperature != 0) token = sample_token();
  if (THREAD == 0) report.tokens[BLOCK] = token;
}
