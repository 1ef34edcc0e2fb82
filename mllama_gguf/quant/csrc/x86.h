// The vector functions that both builds for x86-64 share. vectors.h describes them.

constexpr int kWidth = 32;
#include "vectors.h"

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats widen_bytes(const void* at) {
  return to_floats(Ints(_mm256_cvtepi8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(at)))));
}
INLINE Floats widen_halves(const void* at) { return _mm256_cvtph_ps(read<__m128i>(at)); }
INLINE Words widen_words(const void* at) { return Words(_mm256_cvtepu16_epi32(read<__m128i>(at))); }
INLINE Floats splat_half(const void* at) { return _mm256_cvtph_ps(_mm_set1_epi16(read<int16_t>(at))); }
INLINE Bytes repeat16(const void* at) { return Bytes(_mm256_broadcastsi128_si256(read<__m128i>(at))); }
INLINE Bytes shuffle(Bytes table, Bytes codes) { return Bytes(_mm256_shuffle_epi8(__m256i(table), __m256i(codes))); }
INLINE Bytes repeat_bytes(uint32_t word) {
  return shuffle(Bytes(word + Words{}), Bytes(Longs{0, 1, 2, 3} * 0x0101010101010101));
}

INLINE Bytes side_by_side(Bytes a, Bytes b, int i) {
  return Bytes(i ? _mm256_permute2x128_si256(__m256i(a), __m256i(b), 0x31)
                 : _mm256_inserti128_si256(__m256i(a), _mm256_castsi256_si128(__m256i(b)), 1));
}

INLINE void transpose(Bytes* four) {
  const __m256i a = _mm256_unpacklo_epi32(__m256i(four[0]), __m256i(four[1]));
  const __m256i b = _mm256_unpacklo_epi32(__m256i(four[2]), __m256i(four[3]));
  const __m256i c = _mm256_unpackhi_epi32(__m256i(four[0]), __m256i(four[1]));
  const __m256i d = _mm256_unpackhi_epi32(__m256i(four[2]), __m256i(four[3]));
  four[0] = Bytes(_mm256_unpacklo_epi64(a, b)), four[1] = Bytes(_mm256_unpackhi_epi64(a, b));
  four[2] = Bytes(_mm256_unpacklo_epi64(c, d)), four[3] = Bytes(_mm256_unpackhi_epi64(c, d));
}

// Left to itself, GCC finishes one token's chain of sums before it starts the next, and the processor waits.
template <class Vector>
INLINE Vector in_order(Vector value) {
  asm volatile("" : "+v"(value));
  return value;
}

// Multiplications of bytes want one side unsigned, so a signed weight passes its sign to its activation.
template <int Top>
INLINE __m256i unsigned_side(Bytes weights) {
  return Top == kSigned ? _mm256_abs_epi8(__m256i(weights)) : __m256i(weights);
}

template <int Top>
INLINE __m256i signed_side(Bytes weights, Bytes activations) {
  return Top == kSigned ? _mm256_sign_epi8(__m256i(activations), __m256i(weights)) : __m256i(activations);
}
