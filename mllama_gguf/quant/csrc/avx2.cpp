// x86-64 with AVX2, FMA and F16C. vectors.h describes these functions.
#include "interface.h"

#ifdef __x86_64__
#include <immintrin.h>

#include "x86_features.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx2,fma,f16c")
#endif

namespace {

constexpr int kRegisters = 16;
#include "x86.h"

using Partial = Shorts;

template <int Top>
INLINE Partial accumulate(Partial sums, Bytes w, Bytes x) {
  return in_order(sums + Shorts(_mm256_maddubs_epi16(unsigned_side<Top>(w), signed_side<Top>(w, x))));
}

INLINE Ints add_partial(Ints total, Partial sums) {
  return in_order(total + Ints(_mm256_madd_epi16(__m256i(sums), _mm256_set1_epi16(1))));
}

#define WITH_AVX2
#include "kernels.h"

}  // namespace

#ifdef __clang__
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

const Kernels* avx2_kernels() { return has_avx2() ? &kKernels : nullptr; }

#else

const Kernels* avx2_kernels() { return nullptr; }

#endif
