// Unpackers for the float, uniform and K formats.
#pragma once

#include "blocks_avx2.h"

namespace avx2 {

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

struct Q4_0 : Scaled<32, 18, 32> {
  explicit Q4_0(const uint8_t* block) : Scaled(block) { *scales = read_half(block); }
  __m256i quants(int) const { return minus(nibbles(block + 2), 8); }
};

struct Q4_1 : Scaled<32, 20, 32, true> {
  explicit Q4_1(const uint8_t* block) : Scaled(block) { *scales = read_half(block), *mins = -read_half(block + 2); }
  __m256i quants(int) const { return nibbles(block + 4); }
};

struct Q5_0 : Scaled<32, 22, 32> {
  explicit Q5_0(const uint8_t* block) : Scaled(block) { *scales = read_half(block); }
  __m256i quants(int) const { return nibbles(block + 6) | masked(~spread(read<uint32_t>(block + 2)), -16); }
};

struct Q5_1 : Scaled<32, 24, 32, true> {
  explicit Q5_1(const uint8_t* block) : Scaled(block) { *scales = read_half(block), *mins = -read_half(block + 2); }
  __m256i quants(int) const { return nibbles(block + 8) | masked(spread(read<uint32_t>(block + 4)), 16); }
};

struct Q8_0 : Scaled<32, 34, 32> {
  explicit Q8_0(const uint8_t* block) : Scaled(block) { *scales = read_half(block); }
  __m256i quants(int) const { return load32(block + 2); }
};

struct TQ1_0 : Scaled<256, 54, 32> {
  explicit TQ1_0(const uint8_t* block) : Scaled(block) { fill(scales, read_half(block + 52), _mm_set1_epi8(1)); }
  __m256i quants(int g) const {
    // Each weight's byte, and the power of 3 that brings its digit to the front, one to a pair of bytes.
    constexpr int16_t power[] = {1, 3, 9, 27, 81};
    __m256i bytes = g < 5 ? load32(block) : _mm256_broadcastsi128_si256(load16(block + 32)), powers;
    if (g < 5) {
      powers = _mm256_set1_epi16(power[g]);
    } else if (g < 7) {
      powers = _mm256_setr_m128i(_mm_set1_epi16(power[2 * g - 10]), _mm_set1_epi16(power[2 * g - 9]));
    } else {
      bytes = _mm256_blend_epi32(bytes, _mm256_set1_epi32(read<int32_t>(block + 48)), 0xf0);
      powers = _mm256_setr_epi16(81, 81, 81, 81, 81, 81, 81, 81, 1, 1, 3, 3, 9, 9, 27, 27);
    }
    // With a byte at the top of a word, the product wraps as the byte would, and the digit is what 3 carries out.
    const __m256i three = _mm256_set1_epi16(3), top = _mm256_set1_epi16(-256);
    const __m256i even = _mm256_mulhi_epu16(_mm256_mullo_epi16(_mm256_slli_epi16(bytes, 8), powers), three);
    const __m256i odd = _mm256_mulhi_epu16(_mm256_mullo_epi16(bytes & top, powers), three);
    return minus(even | _mm256_slli_epi16(odd, 8), 1);
  }
};

struct TQ2_0 : Scaled<256, 66, 32> {
  explicit TQ2_0(const uint8_t* block) : Scaled(block) { fill(scales, read_half(block + 64), _mm_set1_epi8(1)); }
  __m256i quants(int g) const { return minus(field(load32(block + g / 4 * 32), 2, g % 4 * 2), 1); }
};

struct Q2_K : Scaled<256, 84, 16, true> {
  explicit Q2_K(const uint8_t* block) : Scaled(block) {
    const __m256i both = nibbles(block);
    fill(scales, read_half(block + 80), _mm256_castsi256_si128(both));
    fill(mins, read_half(block + 82), _mm256_extracti128_si256(both, 1));
  }
  __m256i quants(int g) const { return field(load32(block + 16 + g / 4 * 32), 2, g % 4 * 2); }
};

struct Q3_K : Scaled<256, 110, 16> {
  explicit Q3_K(const uint8_t* block) : Scaled(block) {
    const __m128i low = _mm_srlv_epi64(_mm_set1_epi64x(read<int64_t>(block + 96)), _mm_set_epi64x(4, 0));
    const __m128i high = _mm_srlv_epi32(_mm_set1_epi32(read<int32_t>(block + 104)), _mm_setr_epi32(0, 2, 4, 6));
    const __m128i six = (low & _mm_set1_epi8(15)) | _mm_slli_epi16(high & _mm_set1_epi8(3), 4);
    fill(scales, read_half(block + 108), _mm_sub_epi8(six, _mm_set1_epi8(32)));
  }
  __m256i quants(int g) const {
    return minus(field(load32(block + 32 + g / 4 * 32), 2, g % 4 * 2) | field(load32(block), 1, g, 2), 4);
  }
};

struct Q4_K : Scaled<256, 144, 32, true> {
  explicit Q4_K(const uint8_t* block) : Scaled(block) {
    // Words of 4 groups each. From (d and dmin, scales, mins, nibbles) to (scales, scales, mins, mins).
    const __m128i head = load16(block);
    const __m128i low = _mm_srlv_epi32(_mm_shuffle_epi32(head, _MM_SHUFFLE(3, 2, 3, 1)), _mm_setr_epi32(0, 0, 0, 4));
    const __m128i high = _mm_srli_epi32(_mm_shuffle_epi32(head, _MM_SHUFFLE(2, 2, 1, 1)), 2);
    const __m128i six = (low & _mm_set1_epi64x(0x0f0f0f0f3f3f3f3f)) | (high & _mm_set1_epi64x(0x3030303000000000));
    _mm256_storeu_ps(scales, splat_half(block) * to_floats(six));
    _mm256_storeu_ps(mins, splat_half(block + 2) * to_floats(_mm_unpackhi_epi64(six, six)));
  }
  __m256i quants(int g) const { return field(load32(block + 16 + g / 2 * 32), 4, g % 2 * 4); }
};

struct Q5_K : Q4_K {
  static constexpr int bytes = 176;
  using Q4_K::Q4_K;
  __m256i quants(int g) const {
    return field(load32(block + 48 + g / 2 * 32), 4, g % 2 * 4) | field(load32(block + 16), 1, g, 4);
  }
};

// The commonest format after Q4_K. Applying its scales as integers, and its 32 as an offset, saves instructions.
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
    const __m256i low = load32(block + g / 4 * 64 + g % 2 * 32), high = load32(block + 128 + g / 4 * 32);
    return field(low, 4, g % 4 / 2 * 4) | field(high, 2, g % 4 * 2, 4);
  }
  __m256 products(int g, __m256i q, __m256i x) const {
    const __m256i pair = _mm256_shuffle_epi8(scales, _mm256_set1_epi16(0x0100 + 0x0202 * g));
    return sum_pairs(_mm256_maddubs_epi16(q, x), pair);
  }
  void factors(Rounded x, float* out) const { _mm256_storeu_ps(out, d * _mm256_loadu_ps(x.scales)); }
  __m256 offsets(Rounded x, __m256 total) const {
    const __m256 first = to_floats(load8(block + 192)) * _mm256_loadu_ps(x.sums16);
    const __m256 both = _mm256_fmadd_ps(to_floats(load8(block + 200)), _mm256_loadu_ps(x.sums16 + 8), first);
    return _mm256_fnmadd_ps(d * 32, both, total);
  }
  void expand(int g, __m256i q, float* out) const {
    const int8_t* scale = reinterpret_cast<const int8_t*>(block + 192 + 2 * g);
    for (int half = 0; half < 2; ++half) store_scaled(minus(q, 32), half, d[0] * scale[half], 0, out);
  }
};

}  // namespace avx2
