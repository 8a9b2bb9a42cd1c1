// Attention on stored entries. A SIMD group takes one split of what a row sees, for HEADS queries
// that share a cache head. Each lane holds four values in every 128 of a head. Entries go 32 at a
// time: lane j keeps the score of entry j, so the softmax is updated once for all of them.

#define KEY_QUADS ((KEY_SIZE + 127) / 128)
#define VALUE_QUADS ((VALUE_SIZE + 127) / 128)

const uint lane = thread_index_in_simdgroup;
const uint first_head = thread_position_in_grid.y * HEADS, cache_head = first_head / SHARE;
const uint splits = threads_per_grid.z / queries_shape[0];
const uint row = thread_position_in_grid.z / splits, split = thread_position_in_grid.z % splits;
const size_t first_query = size_t(row) * CACHE_HEADS * SHARE + first_head;

// Lanes past the end of a part read its last quad, against zeros in the query.
float for_key[HEADS][KEY_QUADS + 1][4], for_value[HEADS][VALUE_QUADS][4];
float mixed[HEADS][VALUE_QUADS][4] = {}, totals[HEADS] = {}, peaks[HEADS];
UNROLL for (uint h = 0; h < HEADS; h++) {
    const auto query = queries + (first_query + h) * WHOLE_KEY_SIZE;
    peaks[h] = NOTHING;
    UNROLL for (uint k = 0; k < 4; k++) {
        UNROLL for (int q = 0; q < KEY_QUADS; q++) {
            const int i = (q * 32 + lane) * 4 + k;
            for_key[h][q][k] = i < KEY_SIZE ? query[LATENT * VALUE_SIZE + i] * SCORE_SCALE : 0.0f;
        }
        UNROLL for (int q = 0; q < VALUE_QUADS; q++) {
            const int i = (q * 32 + lane) * 4 + k;
            for_value[h][q][k] = LATENT && i < VALUE_SIZE ? query[i] * SCORE_SCALE : 0.0f;
        }
    }
}

const int begin = begins[row], end = ends[row], origin = origins[row];
#if SPARSE
const int count = chosen_shape[1];
#else
const int count = max(end - begin, 0);
#endif
const int each = (count + 32 * int(splits) - 1) / (32 * int(splits)) * 32;
const int stop = min(count, (int(split) + 1) * each);

for (int block = int(split) * each; block < stop; block += 32) {
    const int place = block + int(lane);
#if SPARSE
    const int number = place < stop ? int(chosen[size_t(row) * count + place]) : -1;
#else
    const int number = begin + place;
#endif
    const bool seen = place < stop && begin <= number && number < end;
    // The cache's first entry is all zeros, and stands in for those that are not seen.
    const uint own = seen ? (table[origin + number / 64] * CACHE_HEADS + cache_head) * 64 + number % 64 : 0;

    float scores[HEADS] = {};
    for (uint j = 0; j < 32; j++) {
        const auto entry = cache + size_t(simd_shuffle(own, ushort(j))) * ENTRY_WORDS;
        float key_dots[HEADS] = {}, value_dots[HEADS] = {};
        UNROLL for (uint k = 0; k < 4; k++) {
            UNROLL for (int q = 0; q < KEY_QUADS; q++) {
                const uint quad = min(q * 32 + int(lane), (KEY_SIZE - 1) / 4);
                const float code = stored_at<KEY_BITS>(entry, quad, k);
                UNROLL for (uint h = 0; h < HEADS; h++) key_dots[h] = fma(code, for_key[h][q][k], key_dots[h]);
            }
            UNROLL for (int q = 0; q < LATENT * VALUE_QUADS; q++) {
                const uint quad = min(q * 32 + int(lane), (VALUE_SIZE - 1) / 4);
                const float code = stored_at<VALUE_BITS>(entry + KEY_WORDS, quad, k);
                UNROLL for (uint h = 0; h < HEADS; h++) value_dots[h] = fma(code, for_value[h][q][k], value_dots[h]);
            }
        }
        UNROLL for (uint h = 0; h < HEADS; h++) {
            float share = key_dots[h] * key_scale_of(entry);
            if (LATENT) share = fma(value_dots[h], value_scale_of(entry), share);
            const float score = simd_sum(share);
            scores[h] = lane == j ? score : scores[h];
        }
    }

    float weights[HEADS];
    UNROLL for (uint h = 0; h < HEADS; h++) {
        const float peak = max(peaks[h], simd_max(seen ? scores[h] : NOTHING));
        const float kept = exp(peaks[h] - peak), weight = seen ? exp(scores[h] - peak) : 0.0f;
        peaks[h] = peak;
        totals[h] = totals[h] * kept + weight;
        weights[h] = weight * value_scale_of(cache + size_t(own) * ENTRY_WORDS);
        UNROLL for (uint i = 0; i < 4 * VALUE_QUADS; i++) mixed[h][i / 4][i % 4] *= kept;
    }

    for (uint j = 0; j < 32; j++) {
        const auto value = cache + size_t(simd_shuffle(own, ushort(j))) * ENTRY_WORDS + KEY_WORDS;
        float shared[HEADS];
        UNROLL for (uint h = 0; h < HEADS; h++) shared[h] = simd_shuffle(weights[h], ushort(j));
        UNROLL for (int q = 0; q < VALUE_QUADS; q++) {
            const uint quad = min(q * 32 + int(lane), (VALUE_SIZE - 1) / 4);
            UNROLL for (uint k = 0; k < 4; k++) {
                const float code = stored_at<VALUE_BITS>(value, quad, k);
                UNROLL for (uint h = 0; h < HEADS; h++) mixed[h][q][k] = fma(code, shared[h], mixed[h][q][k]);
            }
        }
    }
}

UNROLL for (uint h = 0; h < HEADS; h++) {
    device float* part = parts + ((first_query + h) * splits + split) * (VALUE_SIZE + 2);
    const float total = simd_sum(totals[h]);
    UNROLL for (uint i = 0; i < 4 * VALUE_QUADS; i++) {
        const uint at = (i / 4 * 32 + lane) * 4 + i % 4;
        if (at < VALUE_SIZE) part[at] = mixed[h][i / 4][i % 4];
    }
    if (lane == 0) {
        part[VALUE_SIZE] = peaks[h];
        part[VALUE_SIZE + 1] = total;
    }
}
