// Unpackers for the IQ and FP4 formats, whose codes are rows of a table.
#pragma once

#include "blocks_avx2.h"

namespace avx2 {

// Python hands over the `gguf` package's tables. A row is 8, 4 or 1 signed bytes.
inline struct Tables {
  const int64_t *iq1_s, *iq2_xxs, *iq2_xs, *iq2_s;
  const int32_t *iq3_xxs, *iq3_s;
  const int8_t *iq4_nl, *mxfp4;
} tables;

// 32 weights: the rows code(0), code(1) and so on.
template <class Code>
__m256i look_up(const int64_t* table, Code code) {
  return _mm256_setr_epi64x(table[code(0)], table[code(1)], table[code(2)], table[code(3)]);
}

template <class Code>
__m256i look_up(const int32_t* table, Code code) {
  return _mm256_setr_epi32(table[code(0)], table[code(1)], table[code(2)], table[code(3)], table[code(4)],
                           table[code(5)], table[code(6)], table[code(7)]);
}

inline __m256i look_up(const int8_t* table, __m256i codes) {
  return _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load16(table)), codes);
}

inline __m256i flip(__m256i values, uint32_t signs) { return _mm256_sub_epi8(values ^ spread(signs), spread(signs)); }

// Four sets of 7 sign bits, `stride` bits apart, each with an 8th that makes its count even.
inline uint32_t with_parity(uint64_t bits, int stride) {
  uint32_t signs = 0;
  for (int i = 0; i < 4; ++i) signs |= (bits >> stride * i & 127) << 8 * i;
  uint32_t parity = signs ^ signs >> 4;
  parity ^= parity >> 2;
  return signs | ((parity ^ parity >> 1) & 0x01010101) << 7;
}

// 2 n + 1 for each nibble of the low 8 bytes, byte after byte.
inline __m128i odd_nibbles(__m128i bytes) {
  const __m128i n = _mm_unpacklo_epi8(bytes, _mm_srli_epi16(bytes, 4)) & _mm_set1_epi8(15);
  return _mm_add_epi8(n, n) | _mm_set1_epi8(1);
}

// In eighths: the values plus 1/8, or minus it where `down` is all ones.
inline __m256i nudge(__m256i values, __m256i down) {
  return _mm256_add_epi8(masked(_mm256_slli_epi16(values, 3), -8), down | _mm256_set1_epi8(1));
}

struct IQ1_S : Scaled<256, 50, 32> {
  explicit IQ1_S(const uint8_t* block) : Scaled(block) {
    const __m128i odd = (_mm_srli_epi16(load16(block + 34), 11) & _mm_set1_epi16(14)) | _mm_set1_epi16(1);
    fill(scales, read_half(block) / 8, _mm_packs_epi16(odd, odd));
  }
  __m256i quants(int g) const {
    const int word = read<int16_t>(block + 34 + 2 * g);
    const auto code = [&](int i) { return block[2 + 4 * g + i] | (word >> 3 * i & 7) << 8; };
    return nudge(look_up(tables.iq1_s, code), _mm256_set1_epi32(word >> 15));
  }
};

struct IQ1_M : Scaled<256, 56, 16> {
  explicit IQ1_M(const uint8_t* block) : Scaled(block) {
    uint16_t d = 0;
    for (int i = 0; i < 4; ++i) d |= block[49 + 2 * i] >> 4 << 4 * i;
    // Each word four times over, shifted so that another scale is at its top.
    const __m256i words = _mm256_cvtepu16_epi64(load8(block + 48));
    const __m256i copies = _mm256_shufflehi_epi16(_mm256_shufflelo_epi16(words, 0), 0);
    const __m256i tops = _mm256_mullo_epi16(copies, _mm256_set1_epi64x(0x0010008004002000));
    const __m256i odd = _mm256_srli_epi16(tops, 12) | _mm256_set1_epi16(1);
    fill(scales, _cvtsh_ss(d) / 8, _mm_packs_epi16(_mm256_castsi256_si128(odd), _mm256_extracti128_si256(odd, 1)));
  }
  __m256i quants(int g) const {
    const int word = read<uint16_t>(block + 32 + 2 * g);
    const auto code = [&](int i) { return block[4 * g + i] | (word >> 4 * i & 7) << 8; };
    const __m256i signs = _mm256_setr_epi64x(1 << 3, 1 << 7, 1 << 11, 1 << 15);
    return nudge(look_up(tables.iq1_s, code), _mm256_cmpeq_epi64(_mm256_set1_epi64x(word) & signs, signs));
  }
};

struct IQ2_XXS : Scaled<256, 66, 32> {
  explicit IQ2_XXS(const uint8_t* block) : Scaled(block) {
    for (int g = 0; g < 8; ++g) scales[g] = read_half(block) / 8 * (block[9 + 8 * g] >> 3 | 1);
  }
  __m256i quants(int g) const {
    const uint8_t* group = block + 2 + 8 * g;
    const auto code = [&](int i) { return group[i]; };
    return flip(look_up(tables.iq2_xxs, code), with_parity(read<uint32_t>(group + 4), 7));
  }
};

struct IQ2_XS : Scaled<256, 74, 16> {
  explicit IQ2_XS(const uint8_t* block) : Scaled(block) {
    fill(scales, read_half(block) / 8, odd_nibbles(load8(block + 66)));
  }
  __m256i quants(int g) const {
    const uint64_t words = read<uint64_t>(block + 2 + 8 * g);
    const auto code = [&](int i) { return words >> 16 * i & 511; };
    return flip(look_up(tables.iq2_xs, code), with_parity(words >> 9, 16));
  }
};

struct IQ2_S : Scaled<256, 82, 16> {
  explicit IQ2_S(const uint8_t* block) : Scaled(block) {
    fill(scales, read_half(block) / 8, odd_nibbles(load8(block + 74)));
  }
  __m256i quants(int g) const {
    const auto code = [&](int i) { return block[2 + 4 * g + i] | (block[66 + g] >> 2 * i & 3) << 8; };
    return flip(look_up(tables.iq2_s, code), read<uint32_t>(block + 34 + 4 * g));
  }
};

struct IQ3_XXS : Scaled<256, 98, 32> {
  explicit IQ3_XXS(const uint8_t* block) : Scaled(block) {
    const __m256i odd = _mm256_srli_epi32(load32(block + 66), 27) | _mm256_set1_epi32(1);
    _mm256_storeu_ps(scales, read_half(block) / 4 * _mm256_cvtepi32_ps(odd));
  }
  __m256i quants(int g) const {
    const auto code = [&](int i) { return block[2 + 8 * g + i]; };
    return flip(look_up(tables.iq3_xxs, code), with_parity(read<uint32_t>(block + 66 + 4 * g), 7));
  }
};

struct IQ3_S : Scaled<256, 110, 32> {
  explicit IQ3_S(const uint8_t* block) : Scaled(block) {
    fill(scales, read_half(block), odd_nibbles(_mm_cvtsi32_si128(read<int32_t>(block + 106))));
  }
  __m256i quants(int g) const {
    const __m256i high = _mm256_sllv_epi32(_mm256_set1_epi32(block[66 + g]), _mm256_setr_epi32(8, 7, 6, 5, 4, 3, 2, 1));
    alignas(32) uint32_t codes[8];
    _mm256_store_si256(reinterpret_cast<__m256i*>(codes),
                       _mm256_cvtepu8_epi32(load8(block + 2 + 8 * g)) | (high & _mm256_set1_epi32(256)));
    asm("" : "+m"(codes));  // Read back from memory, not lane by lane.
    const auto code = [&](int i) { return codes[i]; };
    return flip(look_up(tables.iq3_s, code), read<uint32_t>(block + 74 + 4 * g));
  }
};

struct IQ4_NL : Scaled<32, 18, 32> {
  explicit IQ4_NL(const uint8_t* block) : Scaled(block) { *scales = read_half(block); }
  __m256i quants(int) const { return look_up(tables.iq4_nl, nibbles(block + 2)); }
};

struct IQ4_XS : Scaled<256, 136, 32> {
  explicit IQ4_XS(const uint8_t* block) : Scaled(block) {
    const __m256i steps = _mm256_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14);
    const __m256i low = _mm256_srlv_epi32(_mm256_set1_epi32(read<int32_t>(block + 4)), _mm256_add_epi32(steps, steps));
    const __m256i high = _mm256_srlv_epi32(_mm256_set1_epi32(read<uint16_t>(block + 2) << 4), steps);
    const __m256i six = (low & _mm256_set1_epi32(15)) | (high & _mm256_set1_epi32(48));
    _mm256_storeu_ps(scales, splat_half(block) * (_mm256_cvtepi32_ps(six) - 32));
  }
  __m256i quants(int g) const { return look_up(tables.iq4_nl, nibbles(block + 8 + 16 * g)); }
};

struct MXFP4 : Scaled<32, 17, 32> {
  explicit MXFP4(const uint8_t* block) : Scaled(block) {
    const uint32_t bits = *block < 2 ? 1u << (21 + *block) : (*block - 1u) << 23;  // The lowest two are subnormal.
    *scales = read<float>(&bits);
  }
  __m256i quants(int) const { return look_up(tables.mxfp4, nibbles(block + 1)); }
};

struct NVFP4 : Scaled<64, 36, 16> {
  explicit NVFP4(const uint8_t* block) : Scaled(block) {
    // Shifted into a half-precision float, whose exponent has a bias of 15 in place of 7.
    const __m128i bytes = _mm_cvtepu8_epi16(_mm_cvtsi32_si128(read<int32_t>(block))), all = _mm_set1_epi16(0x7f);
    const __m128i halves = _mm_slli_epi16(~_mm_cmpeq_epi16(bytes, all) & bytes & all, 7);
    _mm_storeu_ps(scales, _mm_cvtph_ps(halves) * 128);
  }
  __m256i quants(int g) const {
    return look_up(tables.mxfp4, _mm256_permute4x64_epi64(nibbles(block + 4 + 16 * g), _MM_SHUFFLE(3, 1, 2, 0)));
  }
};

}  // namespace avx2
