// Wine 8 lacks this source of random bytes, which every library written in Rust imports.
#include <windows.h>

BOOLEAN WINAPI SystemFunction036(void *bytes, ULONG count);  // RtlGenRandom

__declspec(dllexport) BOOL WINAPI ProcessPrng(BYTE *bytes, SIZE_T count) { return SystemFunction036(bytes, count); }
