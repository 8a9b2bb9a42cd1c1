// From small integers to 16-bit floats.
#include "common.glsl"

// The low byte of each half of `pair`, as (byte - zero) * scale + offset.
uint two_halves(uint pair, int zero, float scale, float offset) {
#if HALF_ARITHMETIC
  // With these bits above it, a byte is the float 1024 + byte.
  precise const f16vec2 centred = unpackFloat2x16(pair | 0x64006400u) - f16vec2(1024 + zero);
  return packFloat2x16(fma(centred, f16vec2(scale), f16vec2(offset)));
#else
  return pack_halves(vec2(ivec2(pair & 0xFFu, pair >> 16) - zero) * scale + offset);
#endif
}

// The bytes of a word stand for values 0, 2, 1 and 3, so that one mask takes two neighbours.
uvec2 four_halves(uint bytes, int zero, float scale, float offset) {
  return uvec2(two_halves(bytes & 0x00FF00FFu, zero, scale, offset), two_halves(bytes >> 8 & 0x00FF00FFu, zero, scale, offset));
}

int value_of_byte(int byte) { return byte / 2 + byte % 2 * 2; }

vec4 floats_of(uvec2 halves) { return vec4(unpackHalf2x16(halves.x), unpackHalf2x16(halves.y)); }
uvec2 halves_of(vec4 x) { return uvec2(pack_halves(x.xy), pack_halves(x.zw)); }
