// How each GGUF format unpacks into AVX2 registers. formats.py describes the layouts.
//
// A block format is built over one block of `weights` weights in `bytes` bytes, at any alignment, and yields
// it in groups of 32 weights:
//   quants(g)          group g's integers, one to a byte
//   products(g, q, x)  their products with 32 int8 activations, summed by fours into int32
//   factors(x, out)    for each group, what turns those sums into real values
//   offsets(x, total)  `total` plus what the block adds that does not depend on the integers
//   expand(g, out)     group g's weights as floats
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
inline __m256i sum_pairs(__m256i words) { return _mm256_madd_epi16(words, _mm256_set1_epi16(1)); }
inline __m256i masked(__m256i bytes, int mask) { return _mm256_and_si256(bytes, _mm256_set1_epi8(mask)); }

// out = q * scale - offset, with one scale for each half of the 32 signed bytes.
inline void store_scaled(__m256i q, float first, float second, float offset, float* out) {
  alignas(32) int8_t bytes[32];
  _mm256_store_si256(reinterpret_cast<__m256i*>(bytes), q);
  for (int i = 0; i < 4; ++i) {
    const __m256 scale = _mm256_set1_ps(i < 2 ? first : second);
    _mm256_storeu_ps(out + 8 * i, _mm256_fmsub_ps(to_floats(load8(bytes + 8 * i)), scale, _mm256_set1_ps(offset)));
  }
}

struct F16 {
  static constexpr int weights = 1, bytes = 2;
  static __m256 widen(__m128i eight) { return _mm256_cvtph_ps(eight); }
};

struct BF16 {
  static constexpr int weights = 1, bytes = 2;
  static __m256 widen(__m128i eight) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(eight), 16));
  }
};

struct Q8_0 {
  static constexpr int weights = 32, bytes = 34;
  const uint8_t* block;
  float d;

  explicit Q8_0(const uint8_t* block) : block(block), d(splat_half(block)[0]) {}
  __m256i quants(int) const { return load32(block + 2); }
  // maddubs wants one unsigned side. Activations stop at 127, so a pair of products fits in 16 bits.
  __m256i products(int, __m256i q, __m256i x) const {
    return sum_pairs(_mm256_maddubs_epi16(_mm256_abs_epi8(q), _mm256_sign_epi8(x, q)));
  }
  void factors(Rounded x, float* out) const { *out = d * *x.scales; }
  __m256 offsets(Rounded, __m256 total) const { return total; }
  void expand(int g, float* out) const { store_scaled(quants(g), d, d, 0, out); }
};

struct Q4_K {
  static constexpr int weights = 256, bytes = 144;
  const uint8_t* block;
  __m256 scales, mins;

  explicit Q4_K(const uint8_t* block) : block(block) {
    // Words of 4 groups each. From (d and dmin, scales, mins, nibbles) to (scales, scales, mins, mins).
    const __m128i head = load16(block);
    const __m128i low = _mm_srlv_epi32(_mm_shuffle_epi32(head, _MM_SHUFFLE(3, 2, 3, 1)), _mm_setr_epi32(0, 0, 0, 4));
    const __m128i high = _mm_srli_epi32(_mm_shuffle_epi32(head, _MM_SHUFFLE(2, 2, 1, 1)), 2);
    const __m128i six = (low & _mm_set1_epi64x(0x0f0f0f0f3f3f3f3f)) | (high & _mm_set1_epi64x(0x3030303000000000));
    scales = splat_half(block) * to_floats(six);
    mins = splat_half(block + 2) * to_floats(_mm_unpackhi_epi64(six, six));
  }
  __m256i quants(int g) const {
    const __m256i both = load32(block + 16 + g / 2 * 32);
    return masked(g % 2 ? _mm256_srli_epi16(both, 4) : both, 15);
  }
  __m256i products(int, __m256i q, __m256i x) const { return sum_pairs(_mm256_maddubs_epi16(q, x)); }
  void factors(Rounded x, float* out) const { _mm256_storeu_ps(out, scales * _mm256_loadu_ps(x.scales)); }
  __m256 offsets(Rounded x, __m256 total) const { return _mm256_fnmadd_ps(mins, _mm256_loadu_ps(x.sums32), total); }
  void expand(int g, float* out) const { store_scaled(quants(g), scales[g], scales[g], mins[g], out); }
};

struct Q6_K {
  static constexpr int weights = 256, bytes = 210;
  const uint8_t* block;
  __m256 d;
  __m256i scales;  // As int16: the even ones in the low lane, the odd ones in the high lane.

  explicit Q6_K(const uint8_t* block) : block(block), d(splat_half(block + 208)) {
    const __m128i order = _mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15);
    scales = _mm256_cvtepi8_epi16(_mm_shuffle_epi8(load16(block + 192), order));
  }
  __m256i quants(int g) const {
    const int half = g / 4, up = 4 - g % 4 * 2;
    const __m256i low = load32(block + half * 64 + g % 2 * 32), high = load32(block + 128 + half * 32);
    return masked(g % 4 < 2 ? low : _mm256_srli_epi16(low, 4), 15) |
           masked(up < 0 ? _mm256_srli_epi16(high, -up) : _mm256_slli_epi16(high, up), 48);
  }
  __m256i products(int g, __m256i q, __m256i x) const {
    const __m256i pair = _mm256_shuffle_epi8(scales, _mm256_set1_epi16(0x0100 + 0x0202 * g));
    return _mm256_madd_epi16(_mm256_maddubs_epi16(q, x), pair);
  }
  void factors(Rounded x, float* out) const { _mm256_storeu_ps(out, d * _mm256_loadu_ps(x.scales)); }
  __m256 offsets(Rounded x, __m256 total) const {
    const __m256 first = to_floats(load8(block + 192)) * _mm256_loadu_ps(x.sums16);
    const __m256 both = _mm256_fmadd_ps(to_floats(load8(block + 200)), _mm256_loadu_ps(x.sums16 + 8), first);
    return _mm256_fnmadd_ps(d * 32, both, total);
  }
  void expand(int g, float* out) const {
    const int8_t* scale = reinterpret_cast<const int8_t*>(block + 192 + 2 * g);
    store_scaled(_mm256_sub_epi8(quants(g), _mm256_set1_epi8(32)), d[0] * scale[0], d[0] * scale[1], 0, out);
  }
};

}  // namespace avx2
