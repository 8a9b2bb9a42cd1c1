// Rounds heads, already turned, to cache entries: one to a SIMD group.

const uint lane = thread_index_in_simdgroup;
const size_t head = thread_position_in_grid.y;
device uint* entry = out + head * ENTRY_WORDS;
const auto key = keys + head * WHOLE_KEY_SIZE + LATENT * VALUE_SIZE;
const auto value = values + head * (LATENT ? WHOLE_KEY_SIZE : VALUE_SIZE);
const uint key_scale = encode_part<KEY_SIZE, KEY_BITS>(key, entry, lane);
const uint value_scale = encode_part<VALUE_SIZE, VALUE_BITS>(value, entry + KEY_WORDS, lane);
if (KEY_BITS < 16 && lane == 0) entry[ENTRY_WORDS - 1] = key_scale | value_scale >> 16;
