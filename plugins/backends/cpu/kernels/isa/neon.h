// 64-bit Arm with the dot-product extension, which multiplies signed bytes by signed bytes.
#include <arm_neon.h>

#define BYTE_ZERO 0

INLINE vf load_f16(const void *p) { return (vf)vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(p))); }
INLINE void store_f16(void *p, vf v) { vst1_u8(p, vreinterpret_u8_f16(vcvt_f16_f32((float32x4_t)v))); }
INLINE vu look_up(const uint8_t *table, vu v) { return (vu)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)v); }
INLINE vu joined(const Quad *q) { return (vu)q[0]; }
INLINE int any_greater(vf a, vf b) { return vmaxvq_u32((uint32x4_t)(a > b)) != 0; }

typedef vi Dot;
INLINE Dot dot_start(int32_t from) { return splat_int(from); }
INLINE vi dot_total(Dot dot, int bits) { return dot; }

// One load of x serves four steps, since the instruction broadcasts any lane itself.
INLINE Dot dot_add(Dot dot, vu codes, int bits, const int8_t *x, int step) {
  const int8x16_t w = (int8x16_t)codes, shared = vld1q_s8(x + 16 * (step / 4));
  switch (step % 4) {
    case 0: return (vi)vdotq_laneq_s32((int32x4_t)dot, w, shared, 0);
    case 1: return (vi)vdotq_laneq_s32((int32x4_t)dot, w, shared, 1);
    case 2: return (vi)vdotq_laneq_s32((int32x4_t)dot, w, shared, 2);
    default: return (vi)vdotq_laneq_s32((int32x4_t)dot, w, shared, 3);
  }
}
