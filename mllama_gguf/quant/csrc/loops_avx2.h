// The inner loops that all formats share.
#pragma once

#include "codebooks_avx2.h"
#include "formats_avx2.h"

namespace avx2 {

// The processor's own prefetcher stops at the end of each page.
constexpr int kPrefetchBytes = 4096;

inline void prefetch(const uint8_t* at, int bytes) {
  for (int line = 0; line < bytes; line += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(at) + kPrefetchBytes + line));
  }
}

inline float sum_lanes(__m256 v) {
  __m128 s = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
  s += _mm_movehl_ps(s, s);
  return s[0] + s[1];
}

inline float max_lanes(__m256 v) {
  __m128 m = _mm_max_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
  m = _mm_max_ps(m, _mm_movehl_ps(m, m));
  return m[0] > m[1] ? m[0] : m[1];
}

inline void round_group(const float* x, Rounded out) {
  __m256 v[4], peak = _mm256_setzero_ps(), poison = _mm256_setzero_ps();
  for (int i = 0; i < 4; ++i) {
    v[i] = _mm256_loadu_ps(x + 8 * i);
    peak = _mm256_max_ps(peak, _mm256_andnot_ps(_mm256_set1_ps(-0.0f), v[i]));
    poison += v[i] * 0;  // Zero, or NaN if an input is not finite: the result must show that.
  }
  const float scale = max_lanes(peak) / 127 + sum_lanes(poison);
  const float inverse = scale > 1e-38f ? 1 / scale : 0;
  __m256i q[4];
  for (int i = 0; i < 4; ++i) {
    v[i] = _mm256_round_ps(v[i] * inverse, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
    q[i] = _mm256_cvtps_epi32(v[i]);
  }
  // Packing works within 128-bit lanes, which the permutation undoes.
  const __m256i packed = _mm256_packs_epi16(_mm256_packs_epi32(q[0], q[1]), _mm256_packs_epi32(q[2], q[3]));
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(out.quants),
                      _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
  *out.scales = scale;
  out.sums16[0] = scale * sum_lanes(v[0] + v[1]);
  out.sums16[1] = scale * sum_lanes(v[2] + v[3]);
  *out.sums32 = out.sums16[0] + out.sums16[1];
}

inline void round_activations(const float* x, int64_t count, Rounded out) {
  for (int64_t i = 0; i < count; i += 32) round_group(x + i, out + i);
}

// One row of a block format times N tokens. A token's result does not depend on N.
template <class Format, int N>
void dot(const uint8_t* row, Rounded x, int64_t length, float* out, int64_t stride) {
  constexpr int groups = Format::weights / 32;
  Rounded tokens[N];
  __m256 totals[N][2] = {};  // Two, so that each addition need not wait for the last.
  for (int n = 0; n < N; ++n) tokens[n] = x + n * length;

  for (uint64_t at = 0; at < uint64_t(length); at += Format::weights, row += Format::bytes) {
    prefetch(row, Format::bytes);
    const Format block(row);
    float factors[N][groups];
#pragma GCC unroll 4
    for (int n = 0; n < N; ++n) {
      block.factors(tokens[n] + at, factors[n]);
      totals[n][1] = block.offsets(tokens[n] + at, totals[n][1]);
    }
    asm("" : "+m"(factors));  // From memory a broadcast is only a load. From a register it is a shuffle.
#pragma GCC unroll 8
    for (int g = 0; g < groups; ++g) {
      const __m256i q = block.quants(g);
#pragma GCC unroll 4
      for (int n = 0; n < N; ++n) {
        const __m256 sums = block.products(g, q, load32(tokens[n].quants + at + 32 * g));
        totals[n][g % 2] = _mm256_fmadd_ps(sums, _mm256_set1_ps(factors[n][g]), totals[n][g % 2]);
      }
    }
  }
  for (int n = 0; n < N; ++n) out[n * stride] = sum_lanes(totals[n][0] + totals[n][1]);
}

template <class Format>
float widen_one(const uint8_t* weight) {
  return Format::widen(_mm_cvtsi32_si128(read<uint16_t>(weight)))[0];
}

// One row of a float format times N tokens.
template <class Format, int N>
void dot(const uint8_t* row, const float* x, int64_t length, float* out, int64_t stride) {
  __m256 totals[N][2] = {};
  int64_t at = 0;
  for (; at + 32 <= length; at += 32) {
    prefetch(row + 2 * at, 64);
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      const __m256 weights = Format::widen(load16(row + 2 * (at + 8 * i)));
#pragma GCC unroll 4
      for (int n = 0; n < N; ++n) {
        totals[n][i % 2] = _mm256_fmadd_ps(weights, _mm256_loadu_ps(x + n * length + at + 8 * i), totals[n][i % 2]);
      }
    }
  }
  for (int n = 0; n < N; ++n) {
    float total = sum_lanes(totals[n][0] + totals[n][1]);
    for (int64_t i = at; i < length; ++i) total += widen_one<Format>(row + 2 * i) * x[n * length + i];
    out[n * stride] = total;
  }
}

// `count` consecutive weights as floats.
template <class Format>
void expand(const uint8_t* packed, int64_t count, float* out) {
  if constexpr (Format::weights == 1) {
    int64_t at = 0;
    for (; at + 8 <= count; at += 8) _mm256_storeu_ps(out + at, Format::widen(load16(packed + 2 * at)));
    for (; at < count; ++at) out[at] = widen_one<Format>(packed + 2 * at);
  } else {
    for (int64_t at = 0; at < count; at += Format::weights, packed += Format::bytes) {
      prefetch(packed, Format::bytes);
      const Format block(packed);
#pragma GCC unroll 8
      for (int g = 0; g < Format::weights / 32; ++g) block.expand(g, block.quants(g), out + at + 32 * g);
    }
  }
}

}  // namespace avx2
