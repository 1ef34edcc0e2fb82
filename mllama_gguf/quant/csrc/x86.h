// The vector functions that the builds for x86-64 share. vectors.h describes them.
//
// WITH_VNNI is for AVX-512's 32 registers of 64 bytes, and WITH_AVX2 for 16 of 32 bytes. Either may have dot products,
// and then VNNI_ENCODING is what the assembler wants before them.

constexpr int kWidth = 32;
#include "vectors.h"

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats widen_bytes(const void* at) {
  return to_floats(Ints(_mm256_cvtepi8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(at)))));
}
INLINE Floats widen_halves(const void* at) { return _mm256_cvtph_ps(read<__m128i>(at)); }
INLINE Words widen_words(const void* at) { return Words(_mm256_cvtepu16_epi32(read<__m128i>(at))); }
INLINE LanePairs sign_extend(LaneBytes bytes) {
  return LanePairs(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(read<int64_t>(&bytes))));
}
INLINE Floats splat_half(const void* at) { return _mm256_cvtph_ps(_mm_set1_epi16(read<int16_t>(at))); }
INLINE Bytes repeat16(const void* at) { return Bytes(_mm256_broadcastsi128_si256(read<__m128i>(at))); }
INLINE Bytes shuffle(Bytes table, Bytes codes) { return Bytes(_mm256_shuffle_epi8(__m256i(table), __m256i(codes))); }

#ifdef WITH_VNNI
#define REGISTER "v"
INLINE Bytes spread_bits(uint32_t word) { return Bytes(_mm256_movm_epi8(word)); }
#else
#define REGISTER "x"  // One of the first 16, even if the compiler is told of AVX-512.
INLINE Bytes spread_bits(uint32_t word) {
  const Bytes each_bit = Bytes(0x8040201008040201u + Longs{});
  return Bytes((shuffle(Bytes(word + Words{}), Bytes(Longs{0, 1, 2, 3} * 0x0101010101010101)) & each_bit) == each_bit);
}
#endif

// Each load puts its float16 in place, since a blend is cheaper than an insertion.
template <int Last = kLanes - 1>
INLINE __m128i blend_halves(const uint8_t* at, int stride) {
  if constexpr (Last == 0) return read<__m128i>(at);
  else return _mm_blend_epi16(blend_halves<Last - 1>(at, stride), read<__m128i>(at + Last * (stride - 2)), 1 << Last);
}

INLINE Floats gather_halves(const uint8_t* at, int stride) { return _mm256_cvtph_ps(blend_halves(at, stride)); }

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
  asm volatile("" : "+" REGISTER(value));
  return value;
}

// A load can fill every lane at no cost, and more of the processor's ports can blend than can insert.
template <class Vector, int Last = kWidth / sizeof(Vector{}[0]) - 1, class Lane>
INLINE Vector from_loads(Lane lane) {
  if constexpr (Last == 0) {
    return lane(0) + Vector{};
  } else {
    constexpr int words = sizeof(Vector{}[0]) / 4, mask = ((1 << words) - 1) << Last * words;
    const Vector before = from_loads<Vector, Last - 1>(lane), last = in_order(lane(Last) + Vector{});
    return Vector(_mm256_blend_epi32(__m256i(before), __m256i(last), mask));
  }
}

#ifdef VNNI_ENCODING
// Each lane of `sums` plus the products of its four bytes in `a`, which are unsigned, and in `b`, or of its two int16.
// In assembly, or GCC copies the sums from one register to another at each step.
template <bool OfBytes, class Sums, class Vector>
INLINE Sums add_dot_products(Sums sums, Vector a, Vector b) {
  if (OfBytes) asm volatile(VNNI_ENCODING "vpdpbusd %2, %1, %0" : "+" REGISTER(sums) : REGISTER(a), REGISTER(b));
  else asm volatile(VNNI_ENCODING "vpdpwssd %2, %1, %0" : "+" REGISTER(sums) : REGISTER(a), REGISTER(b));
  return sums;
}
#endif
