// Reads the layouts of layout.py. SCALE_AT and MINIMUM_AT are written for each by weights.py.

inline float from_bf16(ushort bits) { return as_type<float>(uint(bits) << 16); }

// Half, because the largest is beyond a float. The two smallest become zero.
inline float half_of_e8m0(uchar bits) { return as_type<float>((max(uint(bits), 1u) - 1u) << 23); }

inline float from_e4m3(int bits) {
    int exponent = bits >> 3, fraction = bits & 7;
    float unit = as_type<float>(uint(max(exponent, 1) + 117) << 23);
    return float(exponent ? fraction + 8 : fraction) * unit;
}

// The elements of `codes` that hold 32 values.
#define UNIT_LENGTH (BITS == 16 ? 32 : BITS)

// A shift costs a quarter-rate instruction on M1 and M2, so a code that lies within one word is only
// masked. That leaves it too large by 2 to the power of this.
inline uint place_of(uint i) {
    const uint shift = i * BITS % 32;
    return BITS == 16 || HAS_TABLE || shift + BITS > 32 ? 0 : shift;
}

// What undoes that, exactly.
inline float step_of(uint i) { return as_type<float>((127u - place_of(i)) << 23); }

// Value i of a unit, before its factors and `step_of`.
template <typename Pointer>
inline float code_at(Pointer unit, uint i) {
#if IS_F16
    return float(unit[i]);
#elif IS_BF16
    return from_bf16(unit[i]);
#else
    uint word = i * BITS / 32, shift = i * BITS % 32;
    uint code = unit[word] >> (shift - place_of(i));
    if (shift + BITS > 32) code |= unit[word + 1] << (32 - shift);
    code &= ((1u << BITS) - 1u) << place_of(i);
#if HAS_TABLE
    return code_table[code];
#else
    return float(code);
#endif
#endif
}
