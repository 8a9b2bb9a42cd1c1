// Finds where top_p cuts a whole vocabulary, with BLOCKS blocks for a row. Rounds 0 to 3 each sum the
// weights by one byte of the logits' keys, and round 4 sums each chunk's weights that are kept.
#include "histogram.glsl"

void main() {
  row = BLOCK / BLOCKS;
  if (row >= sampling.outputs) return;
  rules = sampling.rows[row];
  if (rules.wide_nucleus == 0 || find_best() < 0) return;
  const int byte = int(ROUND), first = BLOCK % BLOCKS * BLOCK_CHUNKS, count = min(BLOCK_CHUNKS, CHUNKS - first);
  const uint found = nucleus_key(byte);
  lowest = max(found, UNMASKED);
  clear_bins();
  for (int c = first + SUBGROUP_INDEX; c < first + count; c += SUBGROUPS) {
    uint64_t kept = 0;
    EACH_TOKEN(token, c) {
      if (byte < 4) tally(logit_of(token), found, 24 - 8 * byte, true);
      else kept += kept_weight(token, rules.min_p);
    }
    if (byte == 4) add_to_bin(c - first, kept);
  }
  barrier();
  Nucleus nucleus = nucleus_of(row);
  EACH(i, byte < 4 ? 256 : count) {
    const int at = 2 * (256 * byte + (byte < 4 ? i : first + i));
    if (byte == 4) nucleus.words[at] = low_words[i], nucleus.words[at + 1] = high_words[i];
    else if (bin(i) > 0) {
      const uint carry = uint(atomicAdd(nucleus.words[at], low_words[i]) > ~low_words[i]);
      atomicAdd(nucleus.words[at + 1], high_words[i] + carry);
    }
  }
}
