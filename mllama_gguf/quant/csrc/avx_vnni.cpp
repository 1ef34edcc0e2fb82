// x86-64 with AVX2 and AVX-VNNI: the dot products of bytes without AVX-512. vectors.h describes these functions.
//
// The dot products are all in assembly, so the compiler needs to know only AVX2. setup.py defines NO_AVX_VNNI if the
// assembler is too old for them. The tests define AVX_VNNI_AS_EVEX, for AVX-512's encoding of the same instructions.
#include "interface.h"

#if defined(__x86_64__) && !defined(NO_AVX_VNNI)
#include <immintrin.h>

#include "x86_features.h"

#ifdef AVX_VNNI_AS_EVEX
#define VNNI_ENCODING ""
constexpr auto can_run = has_avx512_vnni;
#else
#define VNNI_ENCODING "%{vex%} "
constexpr auto can_run = has_avx_vnni;
#endif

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

#include "kernels.h"

}  // namespace

#ifdef __clang__
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

const Kernels* avx_vnni_kernels() { return can_run() ? &kKernels : nullptr; }

#else

const Kernels* avx_vnni_kernels() { return nullptr; }

#endif
