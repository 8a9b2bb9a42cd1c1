// Writes and reads the cache entries of entries.py. A SIMD group works on one entry at a time.

#define WHOLE_KEY_SIZE (KEY_SIZE + LATENT * VALUE_SIZE)
#define NOTHING -1e30f

inline float four_bit_level(float x, float gain) { return clamp(floor(x * gain), -8.0f, 7.0f) + 0.5f; }

// Returns the scale, as a bfloat16 in the upper half of a word.
template <uint size, uint bits, typename Input>
inline uint encode_part(Input x, device uint* words, uint lane) {
    float peak = 1e-30f, squares = 0.0f;
    for (uint i = lane; i < size; i += 32) {
        peak = max(peak, fabs(x[i]));
        squares += x[i] * x[i];
    }
    peak = simd_max(peak);
    uint scale = (as_type<uint>(peak / 127.0f) + 0xFFFFu) & 0xFFFF0000u;
    float gain = 0.0f;
    if (bits == 4) {
        const float ratios[6] = {1.0f, 0.94f, 0.88f, 0.82f, 0.76f, 0.70f};
        float best_fit = -1.0f, best_along = 0.0f;
        UNROLL for (uint r = 0; r < 6; r++) {
            const float tried = 7.5f / (peak * ratios[r]);
            float along = 0.0f, length = 0.0f;
            for (uint i = lane; i < size; i += 32) {
                const float level = four_bit_level(x[i], tried);
                along += level * x[i];
                length += level * level;
            }
            along = simd_sum(along);
            const float fit = along * along / simd_sum(length);
            if (fit > best_fit) {
                best_fit = fit;
                best_along = along;
                gain = tried;
            }
        }
        scale = (as_type<uint>(simd_sum(squares) / max(best_along, 1e-30f)) + 0x8000u) & 0xFFFF0000u;
    }
    for (uint word = lane; word < (size + 7) / 8 * bits / 4; word += 32) {
        uint packed = 0;
        UNROLL for (uint k = 0; k < 32 / bits; k++) {
            const uint i = word * (32 / bits) + k;
            const float value = i < size ? x[i] : 0.0f;
            uint code;
            if (bits == 16) code = as_type<ushort>(half(value));
            else if (bits == 8) code = uint(int(rint(value / as_type<float>(scale)))) & 0xFFu;
            else code = uint(four_bit_level(value, gain) + 7.5f);
            packed |= code << (k * bits);
        }
        words[word] = packed;
    }
    return scale;
}

// Value k of the part's `quad`th four, without its scale.
template <uint bits, typename Words>
inline float stored_at(Words words, uint quad, uint k) {
    if (bits == 16) return float(as_type<half>(ushort(words[2 * quad + k / 2] >> (k % 2 * 16))));
    if (bits == 8) return float(int(words[quad] << (24 - 8 * k)) >> 24);
    return float(words[quad / 2] >> (quad % 2 * 16 + 4 * k) & 15u) - 7.5f;
}

template <typename Words>
inline float key_scale_of(Words entry) {
    return KEY_BITS == 16 ? 1.0f : as_type<float>(entry[ENTRY_WORDS - 1] & 0xFFFF0000u);
}

template <typename Words>
inline float value_scale_of(Words entry) {
    return KEY_BITS == 16 ? 1.0f : as_type<float>(entry[ENTRY_WORDS - 1] << 16);
}
