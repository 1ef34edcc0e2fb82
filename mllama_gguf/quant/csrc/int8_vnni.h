// The int8 kernels' register tile on AVX-512 VNNI. int8_kernels.h describes these.

constexpr int kTileRows = 8, kTileVectors = 3, kVectorZero = 128, kFetched = 4;
constexpr bool kPairsSaturate = false;

using TileSums = Ints[kTileRows][kTileVectors];

constexpr int run_length() { return 4; }

// In assembly, since GCC copies the sums from register to register around the intrinsics.
template <bool OfBytes>
INLINE void add_words(TileSums& sums, const void* rows, const Ints* vectors, int64_t steps, const void* next) {
  const char* words = static_cast<const char*>(rows);
  for (int64_t step = 0; step < steps; ++step, vectors += kTileVectors, words += 4 * kTileRows) {
    if (OfBytes) prefetch<kSecondLevel>(next, kFetched * 4 * step, 1);
    Ints columns[kTileVectors];
    UNROLL for (int v = 0; v < kTileVectors; ++v) columns[v] = vectors[v];
    UNROLL for (int n = 0; n < kTileRows; ++n) {
      const Ints row = read<int32_t>(words + 4 * n) + Ints{};
      UNROLL for (int v = 0; v < kTileVectors; ++v) {
        Ints sum = sums[n][v];
        if (OfBytes) asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(columns[v]), "v"(row));
        else asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(columns[v]), "v"(row));
        sums[n][v] = sum;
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
  return Ints(_mm512_mask_blend_epi16(0xaaaaaaaa, __m512i(first), __m512i(Words(second) << 16)));
}
