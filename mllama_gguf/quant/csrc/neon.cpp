// 64-bit Arm with the dot product extension: Apple's chips, and Graviton from 2 on. vectors.h describes these
// functions.
#include "interface.h"

#if defined(__aarch64__) && (defined(__APPLE__) || defined(__linux__))
#include <arm_neon.h>
#ifdef __linux__
#include <sys/auxv.h>
#endif

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("dotprod"))), apply_to = function)
#endif

namespace {

constexpr int kWidth = 16;
constexpr int kRegisters = 32;
#include "vectors.h"

INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats widen_bytes(const void* at) {
  return to_floats(vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(read<uint32_t>(at))))));
}
INLINE Floats widen_halves(const void* at) { return vcvt_f32_f16(read<float16x4_t>(at)); }
INLINE Words widen_words(const void* at) { return vmovl_u16(read<uint16x4_t>(at)); }
INLINE LanePairs sign_extend(LaneBytes bytes) {
  return LanePairs(vget_low_s16(vmovl_s8(vcreate_s8(read<uint32_t>(&bytes)))));
}
INLINE Floats gather_halves(const uint8_t* at, int stride) {
  const auto half = [&](int lane) { return read<uint16_t>(at + lane * stride); };
  return vcvt_f32_f16(vreinterpret_f16_u16(uint16x4_t{half(0), half(1), half(2), half(3)}));
}
INLINE Floats splat_half(const void* at) { return splat(read<__fp16>(at)); }
INLINE Bytes repeat16(const void* at) { return read<Bytes>(at); }
INLINE Bytes shuffle(Bytes table, Bytes codes) { return vqtbl1q_u8(table, codes); }
INLINE Bytes spread_bits(uint32_t word) {
  return vtstq_u8(vcombine_u8(vdup_n_u8(word), vdup_n_u8(word >> 8)), Bytes(0x8040201008040201u + Longs{}));
}

template <class Vector, class Lane>
INLINE Vector from_loads(Lane lane) {
  return from_lanes<Vector>(lane);
}

INLINE Bytes side_by_side(Bytes a, Bytes, int) { return a; }

INLINE void transpose(Bytes* four) {
  const uint32x4x2_t even = vzipq_u32(Words(four[0]), Words(four[2])), odd = vzipq_u32(Words(four[1]), Words(four[3]));
  UNROLL for (int half = 0; half < 2; ++half) {
    four[2 * half] = Bytes(vzip1q_u32(even.val[half], odd.val[half]));
    four[2 * half + 1] = Bytes(vzip2q_u32(even.val[half], odd.val[half]));
  }
}

using Partial = Ints;

// In assembly, since compilers differ on how one file may use an intrinsic from beyond the baseline.
// Volatile, or GCC moves every load ahead of the first of these, and runs out of registers.
template <int Top>
INLINE Partial accumulate(Partial sums, Bytes weights, Bytes activations) {
  asm volatile(
#if !defined(__ARM_FEATURE_DOTPROD) && !defined(__clang__)
      ".arch armv8.2-a+dotprod\n\t"
#endif
      "sdot %0.4s, %1.16b, %2.16b"
      : "+w"(sums)
      : "w"(weights), "w"(activations));
  return sums;
}

#define WITH_NEON
#include "kernels.h"

}  // namespace

#ifdef __clang__
#pragma clang attribute pop
#endif

const Kernels* neon_kernels() {
#ifdef __linux__
  if (!(getauxval(AT_HWCAP) & HWCAP_ASIMDDP)) return nullptr;
#endif
  return &kKernels;
}

#else

const Kernels* neon_kernels() { return nullptr; }

#endif
