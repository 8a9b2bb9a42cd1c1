// Any little-endian CPU: plain vector arithmetic, which the compiler lowers as best it can.

#define BYTE_ZERO 0

INLINE vf load_f16(const void *p) {
  const vu half = load_u16(p), magnitude = half & 0x7fff;
  const vu normal = ((magnitude << 13) + (112 << 23)) | ((vu)(magnitude >= 0x7c00) & 0x7f800000);
  const vu tiny = (vu)(to_floats((vi)magnitude) * 0x1p-24f), is_tiny = (vu)(magnitude < 0x400);
  return (vf)((is_tiny & tiny) | (~is_tiny & normal) | (half & 0x8000) << 16);
}

// For values within the range of halves. Adding 0.5 leaves a tiny one, rounded, in the low bits.
INLINE void store_f16(void *p, vf v) {
  const vu magnitude = (vu)v & 0x7fffffff, is_tiny = (vu)(magnitude < 113 << 23);
  const vu normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const vu tiny = (vu)((vf)magnitude + 0.5f) & 0x7ff;
  const vh halves = __builtin_convertvector((is_tiny & tiny) | (~is_tiny & normal) | ((vu)v >> 16 & 0x8000), vh);
  memcpy(p, &halves, sizeof halves);
}

INLINE vu look_up(const uint8_t *table, vu v) {
  uint8_t bytes[sizeof v];
  memcpy(bytes, &v, sizeof v);
  for (size_t i = 0; i < sizeof v; i++) bytes[i] = table[bytes[i]];
  return load_bits(bytes);
}

INLINE vu joined(const Quad *q) { return (vu)q[0]; }
INLINE int any_greater(vf a, vf b) {
  const vi greater = a > b;
  return greater[0] | greater[1] | greater[2] | greater[3];
}

typedef int16_t Pairs __attribute__((vector_size(4 * LANES)));
typedef uint16_t UnsignedPairs __attribute__((vector_size(4 * LANES)));
typedef vi Dot;
INLINE Dot dot_start(int32_t from) { return splat_int(from); }
INLINE vi dot_total(Dot dot, int bits) { return dot; }
INLINE Pairs even_bytes(Pairs v) { return (Pairs)((UnsignedPairs)v << 8) >> 8; }

// Two products fit in 16 bits: 2 * 128 * 127 < 32768.
INLINE Dot dot_add(Dot dot, vu codes, int bits, const int8_t *x, int step) {
  const Pairs w = (Pairs)codes, shared = (Pairs)splat_four_bytes(x + 4 * step);
  const vi pairs = (vi)(even_bytes(w) * even_bytes(shared) + (w >> 8) * (shared >> 8));
  return dot + (pairs >> 16) + ((vi)((vu)pairs << 16) >> 16);
}
