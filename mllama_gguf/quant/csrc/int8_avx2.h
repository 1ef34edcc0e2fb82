// The int8 kernels' register tile on AVX2. int8_kernels.h describes these.
// It adds pairs of products in 16 bits, so it rounds a little more than the other builds.

constexpr int kTileRows = 4, kTileVectors = 2, kVectorZero = 128, kFetched = 1;
constexpr bool kPairsSaturate = true;

using TileSums = Ints[kTileRows][kTileVectors];

constexpr int run_length() { return 4; }

template <bool OfBytes>
INLINE void add_words(TileSums& sums, const void* rows, const Ints* vectors, int64_t steps, const void* next) {
  const char* words = static_cast<const char*>(rows);
  for (int64_t step = 0; step < steps; ++step, vectors += kTileVectors, words += 4 * kTileRows) {
    if (OfBytes) prefetch<kSecondLevel>(next, kFetched * 4 * step, 1);
    __m256i columns[kTileVectors];
    UNROLL for (int v = 0; v < kTileVectors; ++v) columns[v] = in_order(__m256i(vectors[v]));
    UNROLL for (int n = 0; n < kTileRows; ++n) {
      const __m256i row = _mm256_set1_epi32(read<int32_t>(words + 4 * n));
      UNROLL for (int v = 0; v < kTileVectors; ++v) {
        const __m256i products = OfBytes
                                     ? _mm256_madd_epi16(_mm256_maddubs_epi16(columns[v], row), _mm256_set1_epi16(1))
                                     : _mm256_madd_epi16(columns[v], row);
        sums[n][v] = in_order(sums[n][v] + Ints(products));
      }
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
  return Ints(_mm256_blend_epi16(__m256i(first), __m256i(Words(second) << 16), 0xaa));
}
