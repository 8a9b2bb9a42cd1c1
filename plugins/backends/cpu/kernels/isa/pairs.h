// Integer dot products on x86 without VNNI. Products are summed in 16-bit pairs for as many steps as
// cannot overflow, and then widened. The instruction set supplies:
//   Pairs            a vector of 16-bit integers
//   multiply_pairs   unsigned bytes times signed ones, with neighbours added
//   multiply_signed  the same for two signed vectors. Full-range unsigned bytes would saturate, so it
//                    moves the first one's signs over to the second. On Zen 3, splitting bytes into
//                    nibbles or widening them to 16 bits is no faster.
//   widen            neighbours added into 32 bits
#define BYTE_ZERO 0
#define STEPS_IN_16_BITS(bits) ((bits) <= 4 ? 8 : (bits) == 5 ? 4 : (bits) == 6 ? 2 : 1)

typedef struct { Pairs pairs; vi total; } Dot;
INLINE Dot dot_start(int32_t from) { return (Dot){{0}, splat_int(from)}; }
INLINE vi dot_total(Dot dot, int bits) { return bits == 8 ? dot.total : dot.total + widen(dot.pairs); }

// The empty asm statements stop the compiler from reordering the sums, which spills registers.
INLINE Dot dot_add(Dot dot, vu codes, int bits, const int8_t *x, int step) {
  const vi shared = splat_four_bytes(x + 4 * step);
  if (bits == 8) {
    dot.total += widen(multiply_signed(codes, shared));
    __asm__("" : "+v"(dot.total));
    return dot;
  }
  const Pairs products = multiply_pairs(codes, shared);
  if (step % STEPS_IN_16_BITS(bits)) {
    dot.pairs += products;
  } else {
    if (step) dot.total += widen(dot.pairs);
    dot.pairs = products;
  }
  __asm__("" : "+v"(dot.pairs));
  return dot;
}
