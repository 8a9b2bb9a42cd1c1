// Samples a token by the rules of `RowSampling`. A block has one row, and looks only into the chunks whose
// best logit (summarize.glsl) could matter. Where that could be all, nucleus.glsl goes first.
#include "histogram.glsl"

#define EACH_OPEN_CHUNK(c) for (int c = SUBGROUP_INDEX; c < CHUNKS; c += SUBGROUPS) if (sortable(bests[c]) >= lowest)

// Raises `lowest` to the largest key from which the logits amount to more than `point`, finding it
// a byte at a time. The chunks' best logits first give a bound that few others pass.
void narrow(uint64_t point, bool by_weight) {
  for (int pass = lowest == UNMASKED ? 0 : 1; pass < 2; pass++) {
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
  if (lowest == UNMASKED) EACH(c, CHUNKS) add_to_bin(c, whole(uintBitsToFloat(summary_of(c).z) * weight_of(bests[c])));
  else EACH_OPEN_CHUNK(c) {
    uint64_t sum = 0;
    EACH_TOKEN(token, c) sum += kept_weight(token, least);
    add_to_bin(c, sum);
  }
  return sum_bins();
}

// Sets `lowest`, fills the bins with each chunk's weight that is kept, and sums them.
uint64_t apply_rules() {
  if (rules.wide_nucleus != 0) {
    lowest = nucleus_key(4);
    return load_bins(CHUNK_WEIGHTS_AT, CHUNKS);
  }
  lowest = UNMASKED;
  for (int rule = 0; rule < 2; rule++)
    if (rule == 0 ? rules.top_k > 0 : rules.top_p < 1)
      narrow(rule == 0 ? uint64_t(rules.top_k - 1) : max(share_of(weigh_chunks(0), rules.top_p), 1ul) - 1, rule == 1);
  if (rules.min_p > 0) lowest = max(lowest, sortable(best + (log(rules.min_p) - 0.01) / rules.inverse_temperature));
  return weigh_chunks(rules.min_p);
}

int sample_token() {
  uint64_t point = share_of(apply_rules(), rules.fraction);
  const int chunk = min(locate(point), CHUNKS - 1);
  clear_bins();
  EACH(i, min(CHUNK, WIDTH - chunk * CHUNK)) add_to_bin(i, kept_weight(chunk * CHUNK + i, rules.min_p));
  // A summary's weight was rounded differently, so the point may lie just past the chunk's end.
  return sum_bins() > point ? chunk * CHUNK + locate(point) : int(summary_of(chunk).y);
}

void main() {
  row = BLOCK;
  if (row >= sampling.outputs) return;
  rules = sampling.rows[row];
  int token = find_best();
  if (token >= 0 && rules.inverse_temperature != 0) token = sample_token();
  if (THREAD == 0) report.tokens[row] = token;
}
