// The instructions of Intel's matrix unit. They are assembly because gcc 12's intrinsics do not say
// which memory they touch.
//
// Two sets of registers alternate. Set n has its dots in tmm(n), BAND rows of PART signed codes in
// tmm(2 + n), and PART / 4 vectors of unsigned levels in tmm(4 + n).
#pragma once

static const struct { uint8_t palette, unused[15]; uint16_t row_bytes[16]; uint8_t rows[16]; } REGISTERS = {
    .palette = 1, .row_bytes = {64, 64, PART, PART, 64, 64}, .rows = {BAND, BAND, BAND, BAND, PART / 4, PART / 4}};

INLINE void claim_registers(void) { __asm__ volatile("ldtilecfg %0" :: "m"(REGISTERS)); }

// Otherwise the system saves 8 KiB at every switch of threads.
INLINE void release_registers(void) { __asm__ volatile("tilerelease"); }

INLINE void start_dots(const int set, const int8_t codes[BAND][PART], const vu levels[PART / 4]) {
#define START(dots, tokens, weights)                                                                   \
  __asm__ volatile("tileloadd (%0,%1), %%" tokens "\n tileloadd (%2,%3), %%" weights "\n"              \
                   "tilezero %%" dots "\n tdpbsud %%" weights ", %%" tokens ", %%" dots                \
                   :: "r"(codes), "r"((int64_t)PART), "r"(levels), "r"((int64_t)64) : "memory")
  if (set) START("tmm1", "tmm3", "tmm5");
  else START("tmm0", "tmm2", "tmm4");
#undef START
}

INLINE void store_dots(const int set, vi dots[BAND]) {
  if (set) __asm__ volatile("tilestored %%tmm1, (%0,%1)" :: "r"(dots), "r"((int64_t)64) : "memory");
  else __asm__ volatile("tilestored %%tmm0, (%0,%1)" :: "r"(dots), "r"((int64_t)64) : "memory");
}
