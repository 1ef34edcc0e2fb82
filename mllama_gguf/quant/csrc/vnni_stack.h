// Stacks of two rows, in vectors of 64 bytes. stack.h describes these names, and vectors.h the rest.
// Masks that are full only keep GCC from warning about its own headers.

constexpr int kStack = 2;
constexpr int kTileStacks = 2, kTileTokens = 6;
constexpr int kCachedActivations = 512 << 10;

typedef uint8_t StackBytes __attribute__((vector_size(64)));
typedef uint16_t StackPairs __attribute__((vector_size(64)));
typedef int32_t StackInts __attribute__((vector_size(64)));
typedef float StackFloats __attribute__((vector_size(64)));

INLINE StackBytes stacked(const Bytes& part) { return StackBytes(_mm512_maskz_broadcast_i64x4(0xff, __m256i(part))); }
INLINE StackInts stacked(const Ints& part) { return StackInts(stacked(Bytes(part))); }
INLINE StackFloats stacked(const Floats& part) { return StackFloats(stacked(Bytes(part))); }

template <class Part>
INLINE auto stack(Part part) {
  const __m512i low = _mm512_castsi256_si512(__m256i(part(0)));
  return decltype(stacked(part(0)))(_mm512_maskz_inserti64x4(0xff, low, __m256i(part(1)), 1));
}

template <class Address>
INLINE StackBytes read_sixteens(Address address) {
  __m512i all = _mm512_maskz_broadcast_i32x4(0xffff, read<__m128i>(address(0, 0)));
  UNROLL for (int i = 1; i < 4; ++i) {
    all = _mm512_mask_broadcast_i32x4(all, 15 << 4 * i, read<__m128i>(address(i / 2, i % 2 * 4)));
  }
  return StackBytes(all);
}

INLINE StackFloats fma(StackFloats a, StackFloats b, StackFloats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE StackFloats to_floats(StackInts values) { return __builtin_convertvector(values, StackFloats); }

INLINE StackBytes shuffle(StackBytes table, StackBytes codes) {
  return StackBytes(_mm512_shuffle_epi8(__m512i(table), __m512i(codes)));
}

INLINE StackBytes side_by_side(StackBytes a, StackBytes b, int i) {
  return StackBytes(_mm512_permutex2var_epi64(__m512i(a), __m512i{0, 1, 8, 9, 4, 5, 12, 13} + 2 * i, __m512i(b)));
}

INLINE void transpose(StackBytes* four) {
  const __m512i a = _mm512_maskz_unpacklo_epi32(0xffff, __m512i(four[0]), __m512i(four[1]));
  const __m512i b = _mm512_maskz_unpacklo_epi32(0xffff, __m512i(four[2]), __m512i(four[3]));
  const __m512i c = _mm512_maskz_unpackhi_epi32(0xffff, __m512i(four[0]), __m512i(four[1]));
  const __m512i d = _mm512_maskz_unpackhi_epi32(0xffff, __m512i(four[2]), __m512i(four[3]));
  four[0] = StackBytes(_mm512_maskz_unpacklo_epi64(0xff, a, b));
  four[1] = StackBytes(_mm512_maskz_unpackhi_epi64(0xff, a, b));
  four[2] = StackBytes(_mm512_maskz_unpacklo_epi64(0xff, c, d));
  four[3] = StackBytes(_mm512_maskz_unpackhi_epi64(0xff, c, d));
}
