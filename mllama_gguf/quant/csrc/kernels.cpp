// The C interface that native.py loads. It includes no torch header, so one build serves every torch version,
// and it runs on torch's threads through the address of torch_parallel_for. The caller checks all arguments.
#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <memory>
#include <new>

#define EXPORT extern "C" __attribute__((visibility("default")))

using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain, void (*)(int64_t, int64_t, void*), void*);

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>

// Only these headers are built for AVX2, so the library loads on any x86-64 processor.
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#include "loops_avx2.h"
#pragma clang attribute pop
#else
#pragma GCC push_options
#pragma GCC target("avx2,fma,f16c")
#include "loops_avx2.h"
#pragma GCC pop_options
#endif

namespace {

constexpr int kFailed = 1;
ParallelFor parallel_for;

// Calls work(first, last) over all rows. Threads take the next rows as they finish, so a slow core holds up
// no other. A task is long enough for the prefetcher, and short enough to stay in the second-level cache.
template <class Work>
int for_rows(int64_t rows, int64_t row_bytes, int64_t threads, Work work) {
  const int64_t step = std::max<int64_t>((256 << 10) / std::max<int64_t>(row_bytes, 1), 1);
  std::atomic<int64_t> next{0};
  auto drain = [&] {
    for (int64_t first; (first = next.fetch_add(step)) < rows;) work(first, std::min(first + step, rows));
  };
  auto run = [](int64_t, int64_t, void* context) { (*static_cast<decltype(drain)*>(context))(); };
  return parallel_for(0, std::min(threads, (rows + step - 1) / step), 1, run, &drain);
}

template <class Format, class Activations>
int multiply(const uint8_t* packed, Activations x, float* out, int64_t rows, int64_t length, int64_t tokens,
             int64_t threads) {
  using Dot = void (*)(const uint8_t*, Activations, int64_t, float*, int64_t);
  const Dot dots[] = {avx2::dot<Format, 1>, avx2::dot<Format, 2>, avx2::dot<Format, 3>, avx2::dot<Format, 4>};
  const int64_t row_bytes = length / Format::weights * Format::bytes;
  return for_rows(rows, row_bytes, threads, [&](int64_t first, int64_t last) {
    for (int64_t token = 0; token < tokens; token += 4) {
      const Dot dot = dots[std::min<int64_t>(tokens - token, 4) - 1];
      for (int64_t row = first; row < last; ++row) {
        dot(packed + row * row_bytes, x + token * length, length, out + token * rows + row, rows);
      }
    }
  });
}

template <class Format>
struct Kernels {
  static int linear(const uint8_t* packed, const float* x, float* out, int64_t rows, int64_t length, int64_t tokens,
                    int64_t threads) {
    if constexpr (Format::weights == 1) {
      return multiply<Format>(packed, x, out, rows, length, tokens, threads);
    } else {
      // Each group of 32 takes 32 bytes of quants and 4 floats. Quants start on a cache line.
      struct alignas(64) Line {
        float floats[16];
      };
      const int64_t groups = tokens * length / 32;
      const std::unique_ptr<Line[]> scratch(new (std::nothrow) Line[groups * 48 / 64 + 1]);
      if (!scratch) return kFailed;
      float* const floats = reinterpret_cast<float*>(scratch.get());
      const avx2::Rounded rounded{reinterpret_cast<int8_t*>(floats), floats + 8 * groups, floats + 9 * groups,
                                  floats + 11 * groups};
      avx2::round_activations(x, tokens * length, rounded);
      return multiply<Format>(packed, rounded, out, rows, length, tokens, threads);
    }
  }

  static int expand(const uint8_t* packed, float* out, int64_t rows, int64_t length, int64_t threads) {
    const int64_t row_bytes = length / Format::weights * Format::bytes;
    return for_rows(rows, row_bytes, threads, [&](int64_t first, int64_t last) {
      avx2::expand<Format>(packed + first * row_bytes, (last - first) * length, out + first * length);
    });
  }
};

// Calls `call` with the kernels of a GGML type number.
template <class Call>
int with_kernels(int64_t type, Call call) {
  switch (type) {
    case 1: return call(Kernels<avx2::F16>());
    case 2: return call(Kernels<avx2::Q4_0>());
    case 3: return call(Kernels<avx2::Q4_1>());
    case 6: return call(Kernels<avx2::Q5_0>());
    case 7: return call(Kernels<avx2::Q5_1>());
    case 8: return call(Kernels<avx2::Q8_0>());
    case 10: return call(Kernels<avx2::Q2_K>());
    case 11: return call(Kernels<avx2::Q3_K>());
    case 12: return call(Kernels<avx2::Q4_K>());
    case 13: return call(Kernels<avx2::Q5_K>());
    case 14: return call(Kernels<avx2::Q6_K>());
    case 16: return call(Kernels<avx2::IQ2_XXS>());
    case 17: return call(Kernels<avx2::IQ2_XS>());
    case 18: return call(Kernels<avx2::IQ3_XXS>());
    case 19: return call(Kernels<avx2::IQ1_S>());
    case 20: return call(Kernels<avx2::IQ4_NL>());
    case 21: return call(Kernels<avx2::IQ3_S>());
    case 22: return call(Kernels<avx2::IQ2_S>());
    case 23: return call(Kernels<avx2::IQ4_XS>());
    case 29: return call(Kernels<avx2::IQ1_M>());
    case 30: return call(Kernels<avx2::BF16>());
    case 34: return call(Kernels<avx2::TQ1_0>());
    case 35: return call(Kernels<avx2::TQ2_0>());
    case 39: return call(Kernels<avx2::MXFP4>());
    case 40: return call(Kernels<avx2::NVFP4>());
    default: return kFailed;
  }
}

}  // namespace

// Whether this processor can run the kernels.
EXPORT int mllama_init(ParallelFor torch_parallel_for) {
  parallel_for = torch_parallel_for;
  unsigned a, b, c, d;
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __get_cpuid(1, &a, &b, &c, &d) &&
         (c & bit_F16C);
}

// The tables of the codebook formats, in the order of avx2::Tables. They must outlive every later call.
EXPORT void mllama_set_tables(const avx2::Tables* tables) { avx2::tables = *tables; }

EXPORT int mllama_supports(int64_t type) {
  return with_kernels(type, [](auto) { return 0; }) == 0;
}

// out[tokens, rows] = x[tokens, length] times the transpose of packed[rows, length]. Returns 0 on success.
EXPORT int mllama_linear(int64_t type, const uint8_t* packed, const float* x, float* out, int64_t rows,
                         int64_t length, int64_t tokens, int64_t threads) {
  return with_kernels(type, [&](auto kernels) { return kernels.linear(packed, x, out, rows, length, tokens, threads); });
}

// out[rows, length] = packed[rows, length], exactly. Returns 0 on success.
EXPORT int mllama_expand(int64_t type, const uint8_t* packed, float* out, int64_t rows, int64_t length,
                         int64_t threads) {
  return with_kernels(type, [&](auto kernels) { return kernels.expand(packed, out, rows, length, threads); });
}

#else

EXPORT int mllama_init(ParallelFor) { return 0; }

#endif
