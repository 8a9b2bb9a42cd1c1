// As much of Metal as the kernels use, in C++ for OpenCL, which also has address spaces. As in
// Metal, each function takes arguments of one type, so a call that mixes types is ambiguous.

#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#define device __global
#define constant __constant

using uchar = unsigned char;
using ushort = unsigned short;
using uint = unsigned int;
using size_t = unsigned long;
using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using uint8_t = uchar;
using uint16_t = ushort;
using uint32_t = uint;
using float16_t = half;
using uint3 = uint __attribute__((ext_vector_type(3)));

#define FOR_NUMBERS(T)                       \
    T min(T, T), max(T, T), clamp(T, T, T);  \
    T simd_sum(T), simd_max(T), simd_shuffle(T, ushort), simd_shuffle_xor(T, ushort);
#define FOR_FLOATS(T) FOR_NUMBERS(T) T fabs(T), floor(T), rint(T), exp(T), log(T), fma(T, T, T);
FOR_NUMBERS(short) FOR_NUMBERS(ushort) FOR_NUMBERS(int) FOR_NUMBERS(uint)
FOR_NUMBERS(long) FOR_NUMBERS(size_t) FOR_FLOATS(half) FOR_FLOATS(float)

template <typename To, typename From> To as_type(From value) { return __builtin_bit_cast(To, value); }
