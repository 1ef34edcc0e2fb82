// What the formats' unpackers are made of. The Python package `formats` describes the layouts.
//
// A block format is built over one block of `weights` weights in `bytes` bytes, at any alignment, and yields
// it in groups of 32 weights:
//   quants(g)          group g's integers, one to a byte
//   products(g, q, x)  their products with 32 int8 activations, summed by fours
//   factors(x, out)    for each group, what turns those sums into real values
//   offsets(x, total)  `total` plus what the block adds that does not depend on the integers
//   expand(g, q, out)  group g's weights as floats
// A float format only widens 8 weights at a time.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstring>

namespace avx2 {

// Activations rounded to int8 in groups of 32. The sums are of the rounded values, by 16 and by 32.
struct Rounded {
  int8_t* quants;
  float *scales, *sums16, *sums32;

  Rounded operator+(uint64_t n) const { return {quants + n, scales + n / 32, sums16 + n / 16, sums32 + n / 32}; }
};

template <class T>
inline T read(const void* at) {
  T value;
  std::memcpy(&value, at, sizeof value);
  return value;
}

inline __m128i load8(const void* at) { return _mm_loadl_epi64(static_cast<const __m128i*>(at)); }
inline __m128i load16(const void* at) { return _mm_loadu_si128(static_cast<const __m128i*>(at)); }
inline __m256i load32(const void* at) { return _mm256_loadu_si256(static_cast<const __m256i*>(at)); }
inline __m256 splat_half(const void* at) { return _mm256_cvtph_ps(_mm_set1_epi16(read<int16_t>(at))); }
inline __m256 to_floats(__m128i low8) { return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(low8)); }
inline float read_half(const void* at) { return _cvtsh_ss(read<uint16_t>(at)); }
inline __m256 sum_pairs(__m256i words, __m256i scales = _mm256_set1_epi16(1)) {
  return _mm256_cvtepi32_ps(_mm256_madd_epi16(words, scales));
}
inline __m256i masked(__m256i bytes, int mask) { return _mm256_and_si256(bytes, _mm256_set1_epi8(mask)); }
inline __m256i minus(__m256i bytes, int value) { return _mm256_sub_epi8(bytes, _mm256_set1_epi8(value)); }

// The `bits`-wide field at bit `from` of each byte, moved to bit `to`.
inline __m256i field(__m256i bytes, int bits, int from, int to = 0) {
  const __m256i moved = from > to ? _mm256_srli_epi16(bytes, from - to) : _mm256_slli_epi16(bytes, to - from);
  return masked(moved, ((1 << bits) - 1) << to);
}

// The low nibbles of 16 bytes, then their high ones.
inline __m256i nibbles(const void* at) { return masked(_mm256_set_m128i(_mm_srli_epi16(load16(at), 4), load16(at)), 15); }

// A byte for each bit: all ones where it is set.
inline __m256i spread(uint32_t bits) {
  const __m256i which_byte = _mm256_setr_epi64x(0, 0x0101010101010101, 0x0202020202020202, 0x0303030303030303);
  const __m256i which_bit = _mm256_set1_epi64x(0x8040201008040201);
  return _mm256_cmpeq_epi8(_mm256_shuffle_epi8(_mm256_set1_epi32(bits), which_byte) & which_bit, which_bit);
}

// Half of the 32 signed bytes `q`, times `scale` less `offset`, into that half of `out`.
inline void store_scaled(__m256i q, int half, float scale, float offset, float* out) {
  const __m128i bytes = half ? _mm256_extracti128_si256(q, 1) : _mm256_castsi256_si128(q);
  for (int i = 0; i < 2; ++i) {
    const __m256 values = to_floats(i ? _mm_unpackhi_epi64(bytes, bytes) : bytes);
    _mm256_storeu_ps(out + 16 * half + 8 * i, _mm256_fmsub_ps(values, _mm256_set1_ps(scale), _mm256_set1_ps(offset)));
  }
}

// All but `quants` of a format whose weights are scale * q, with a scale for every `Span` of them (16 or 32).
// With `Mins` they are scale * q - min, and q is not negative. The format's constructor fills the arrays.
template <int Weights, int Bytes, int Span, bool Mins = false>
struct Scaled {
  static constexpr int weights = Weights, bytes = Bytes, spans = Weights / Span;
  const uint8_t* block;
  float scales[spans], mins[spans];

  explicit Scaled(const uint8_t* block) : block(block) {}
  __m256 products(int g, __m256i q, __m256i x) const {
    // maddubs wants one unsigned side. Activations stop at 127, so a pair of products fits in 16 bits.
    const __m256 sums = sum_pairs(Mins ? _mm256_maddubs_epi16(q, x)
                                       : _mm256_maddubs_epi16(_mm256_abs_epi8(q), _mm256_sign_epi8(x, q)));
    if constexpr (Span == 32) return sums;
    else return sums * _mm256_blend_ps(_mm256_set1_ps(scales[2 * g]), _mm256_set1_ps(scales[2 * g + 1]), 0xf0);
  }
  void factors(Rounded x, float* out) const {
    if constexpr (Span == 16) std::memcpy(out, x.scales, Weights / 32 * sizeof(float));
    else if constexpr (spans == 1) *out = *scales * *x.scales;
    else _mm256_storeu_ps(out, _mm256_loadu_ps(scales) * _mm256_loadu_ps(x.scales));
  }
  __m256 offsets(Rounded x, __m256 total) const {
    const float* sums = Span == 32 ? x.sums32 : x.sums16;
    if constexpr (Mins && spans == 1) {
      total -= __m256{*mins * *sums};
    } else if constexpr (Mins) {
      for (int i = 0; i < spans; i += 8) {
        total = _mm256_fnmadd_ps(_mm256_loadu_ps(mins + i), _mm256_loadu_ps(sums + i), total);
      }
    }
    return total;
  }
  void expand(int g, __m256i q, float* out) const {
    for (int half = 0; half < 2; ++half) {
      const int i = (32 * g + 16 * half) / Span;
      store_scaled(q, half, scales[i], Mins ? mins[i] : 0, out);
    }
  }

 protected:
  // out[i] = d * the i-th signed byte of `integers`.
  static void fill(float* out, float d, __m128i integers) {
    _mm256_storeu_ps(out, d * to_floats(integers));
    if constexpr (spans == 16) _mm256_storeu_ps(out + 8, d * to_floats(_mm_unpackhi_epi64(integers, integers)));
  }
};

}  // namespace avx2
