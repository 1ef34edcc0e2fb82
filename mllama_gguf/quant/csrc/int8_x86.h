// The int8 kernels' register tile on x86-64. int8_kernels.h describes these.

#ifdef VNNI_ENCODING
constexpr int kTileRows = kRegisters / 4, kTileVectors = 3, kFetched = kWidth / 16;
constexpr bool kPairsSaturate = false;
#else
// AVX2 adds pairs of products in 16 bits, so it rounds a little more than the other builds.
constexpr int kTileRows = 4, kTileVectors = 2, kFetched = 1;
constexpr bool kPairsSaturate = true;

template <bool OfBytes>
INLINE Ints add_dot_products(Ints sums, Ints a, Ints b) {
  if (OfBytes) return add_partial(sums, Partial(_mm256_maddubs_epi16(__m256i(a), __m256i(b))));
  return in_order(sums + Ints(_mm256_madd_epi16(__m256i(a), __m256i(b))));
}
#endif

constexpr int kVectorZero = 128;

using TileSums = Ints[kTileRows][kTileVectors];

constexpr int run_length() { return 4; }

template <bool OfBytes>
INLINE void add_words(TileSums& sums, const void* rows, const Ints* vectors, int64_t steps, const void* next) {
  const char* words = static_cast<const char*>(rows);
  for (int64_t step = 0; step < steps; ++step, vectors += kTileVectors, words += 4 * kTileRows) {
    if (OfBytes) prefetch<kSecondLevel>(next, kFetched * 4 * step, 1);
    Ints columns[kTileVectors];
    UNROLL for (int v = 0; v < kTileVectors; ++v) columns[v] = in_order(vectors[v]);
    UNROLL for (int n = 0; n < kTileRows; ++n) {
      const Ints row = read<int32_t>(words + 4 * n) + Ints{};
      UNROLL for (int v = 0; v < kTileVectors; ++v) sums[n][v] = add_dot_products<OfBytes>(sums[n][v], columns[v], row);
    }
  }
}

INLINE void add_bytes(TileSums& sums, const int8_t* rows, const Ints* vectors, int64_t depth, const void* next) {
  add_words<true>(sums, rows, vectors, depth / 4, next);
}

INLINE void add_shorts(TileSums& sums, const int16_t* rows, const Ints* vectors, int64_t pairs) {
  add_words<false>(sums, rows, vectors, pairs, nullptr);
}

INLINE Ints pair_up(Ints first, Ints second) {
#ifdef WITH_VNNI
  return Ints(_mm512_mask_blend_epi16(0xaaaaaaaa, __m512i(first), __m512i(Words(second) << 16)));
#else
  return Ints(_mm256_blend_epi16(__m256i(first), __m256i(Words(second) << 16), 0xaa));
#endif
}
