// x86-64 with AVX-512 and its dot products of bytes. Vectors have 32 bytes, since kLanes spans must fit in a block,
// except in the vnni_*.h files. vectors.h describes these functions.
#include "interface.h"

#ifdef __x86_64__
#include <immintrin.h>

#include "x86_features.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c,avx512vl,avx512bw,avx512vnni"))), apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx2,fma,f16c,avx512vl,avx512bw,avx512vnni,prefer-vector-width=256")
#endif

namespace {

#define WITH_VNNI
#define VNNI_ENCODING ""
constexpr int kRegisters = 32;
#include "x86.h"

#include "kernels.h"

}  // namespace

#ifdef __clang__
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

const Kernels* vnni_kernels() { return has_avx512_vnni() ? &kKernels : nullptr; }

#else

const Kernels* vnni_kernels() { return nullptr; }

#endif
