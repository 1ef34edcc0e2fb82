// What an x86-64 processor and its operating system can run. __builtin_cpu_supports needs a runtime library to have
// initialised it, and in a Windows DLL it denies everything.
#pragma once

#include <cpuid.h>

#include <cstdint>

constexpr bool has_all(uint32_t bits, uint32_t wanted) { return (bits & wanted) == wanted; }

// XCR0: the registers that the system keeps when it switches threads. Only a processor with OSXSAVE may be asked.
inline uint32_t saved_registers() {
  uint32_t low, high;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

inline bool has_avx2() {
  constexpr uint32_t kXmmAndYmm = 0x06;
  unsigned a, b, c, d;
  if (!__get_cpuid(1, &a, &b, &c, &d) || !has_all(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return false;
  return has_all(saved_registers(), kXmmAndYmm) && __get_cpuid_count(7, 0, &a, &b, &c, &d) && has_all(b, bit_AVX2);
}

inline bool has_avx_vnni() {
  constexpr uint32_t kAvxVnni = 1 << 4;  // An older cpuid.h has no name for it.
  unsigned a, b, c, d;
  if (!has_avx2() || !__get_cpuid_count(7, 0, &a, &b, &c, &d) || a < 1) return false;  // `a` is the last subleaf.
  return __get_cpuid_count(7, 1, &a, &b, &c, &d) && has_all(a, kAvxVnni);
}

inline bool has_avx512_vnni() {
  constexpr uint32_t kMasksAndZmm = 0xe0;
  unsigned a, b, c, d;
  return has_avx2() && has_all(saved_registers(), kMasksAndZmm) && __get_cpuid_count(7, 0, &a, &b, &c, &d) &&
         has_all(b, bit_AVX512F | bit_AVX512VL | bit_AVX512BW) && has_all(c, bit_AVX512VNNI);
}
