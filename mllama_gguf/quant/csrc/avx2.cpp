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

#define WITH_AVX2
constexpr int kRegisters = 16;
#include "x86.h"

using Partial = Shorts;

// Multiplications of bytes want one side unsigned, so a signed weight passes its sign to its activation.
template <int Top>
INLINE Partial accumulate(Partial sums, Bytes weights, Bytes activations) {
  __m256i w = __m256i(weights), x = __m256i(activations);
  if (Top == kSigned) x = _mm256_sign_epi8(x, w), w = _mm256_abs_epi8(w);
  return in_order(sums + Shorts(_mm256_maddubs_epi16(w, x)));
}

INLINE Ints add_partial(Ints total, Partial sums) {
  return in_order(total + Ints(_mm256_madd_epi16(__m256i(sums), _mm256_set1_epi16(1))));
}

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
