// The int8 kernels' register tile on NEON, with dot products or with i8mm's 2 x 8 x 2 matmuls. int8_kernels.h
// describes these.

constexpr int kTileRows = 8, kTileVectors = 3, kVectorZero = 0, kFetched = 0;
constexpr bool kPairsSaturate = false;

using TileSums = Ints[kTileRows][kTileVectors];

// In assembly, since compilers differ on how one file may use an intrinsic from beyond the baseline.
#if defined(__ARM_FEATURE_DOTPROD) || defined(__clang__)
#define WITH_DOT_PRODUCTS ""
#else
#define WITH_DOT_PRODUCTS ".arch armv8.2-a+dotprod\n\t"
#endif

// Only on Linux, since Apple's chips do no more work in a cycle with it.
#ifdef __linux__
inline const bool has_i8mm = getauxval(AT_HWCAP2) >> 13 & 1;

INLINE void add_by_i8mm(TileSums& sums, const int8_t* rows, const Ints* vectors, int64_t depth) {
  Ints squares[kTileRows / 2][2 * kTileVectors] = {};  // Of two rows and two columns.
  for (int64_t at = 0; at < depth; at += 8, rows += 8 * kTileRows, vectors += 2 * kTileVectors) {
    Ints two_rows[kTileRows / 2];
    UNROLL for (int n = 0; n < kTileRows / 2; ++n) two_rows[n] = read<Ints>(rows + 16 * n);
    UNROLL for (int v = 0; v < 2 * kTileVectors; ++v) {
      UNROLL for (int n = 0; n < kTileRows / 2; ++n) {
        Ints sum = squares[n][v];
        asm(WITH_DOT_PRODUCTS ".arch_extension i8mm\n\tsmmla %0.4s, %1.16b, %2.16b"
            : "+w"(sum)
            : "w"(two_rows[n]), "w"(vectors[v]));
        squares[n][v] = sum;
      }
    }
  }
  UNROLL for (int n = 0; n < kTileRows / 2; ++n) {
    UNROLL for (int v = 0; v < kTileVectors; ++v) {
      const Longs left = Longs(squares[n][2 * v]), right = Longs(squares[n][2 * v + 1]);
      sums[2 * n][v] = Ints(Longs{left[0], right[0]}), sums[2 * n + 1][v] = Ints(Longs{left[1], right[1]});
    }
  }
}

inline int run_length() { return has_i8mm ? 8 : 4; }
#else
constexpr int run_length() { return 4; }
#endif

template <int Lane>
INLINE void add_dots(Ints (&sums)[kTileVectors], const Ints* vectors, Ints four_rows) {
  UNROLL for (int v = 0; v < kTileVectors; ++v) {
    Ints sum = sums[v];
    asm(WITH_DOT_PRODUCTS "sdot %0.4s, %1.16b, %2.4b[%c3]" : "+w"(sum) : "w"(vectors[v]), "w"(four_rows), "i"(Lane));
    sums[v] = sum;
  }
}

// With no offset on the vectors' side, the sums begin as zeros.
INLINE void add_bytes(TileSums& sums, const int8_t* rows, const Ints* vectors, int64_t depth, const void*) {
#ifdef __linux__
  if (has_i8mm) return add_by_i8mm(sums, rows, vectors, depth);
#endif
  for (int64_t at = 0; at < depth; at += 4, rows += 4 * kTileRows, vectors += kTileVectors) {
    UNROLL for (int n = 0; n < kTileRows; n += 4) {
      const Ints four = read<Ints>(rows + 4 * n);
      add_dots<0>(sums[n], vectors, four), add_dots<1>(sums[n + 1], vectors, four);
      add_dots<2>(sums[n + 2], vectors, four), add_dots<3>(sums[n + 3], vectors, four);
    }
  }
}

// In assembly, since GCC would move each row's value into a register of its own, and run out of them.
template <int Pair>
INLINE void add_pair(Ints (&sums)[kTileVectors], const Ints (&columns)[kTileVectors], Ints four_rows) {
  UNROLL for (int v = 0; v < kTileVectors; ++v) {
    Ints sum = sums[v];
    asm("smlal %0.4s, %1.4h, %2.h[%c3]\n\tsmlal2 %0.4s, %1.8h, %2.h[%c4]"
        : "+&w"(sum)
        : "w"(columns[v]), "x"(four_rows), "i"(2 * Pair), "i"(2 * Pair + 1));
    sums[v] = sum;
  }
}

INLINE void add_shorts(TileSums& sums, const int16_t* rows, const Ints* vectors, int64_t pairs) {
  for (int64_t pair = 0; pair < pairs; ++pair, rows += 2 * kTileRows, vectors += kTileVectors) {
    const Ints columns[kTileVectors] = {vectors[0], vectors[1], vectors[2]};
    UNROLL for (int n = 0; n < kTileRows; n += 4) {
      const Ints four = read<Ints>(rows + 2 * n);
      add_pair<0>(sums[n], columns, four), add_pair<1>(sums[n + 1], columns, four);
      add_pair<2>(sums[n + 2], columns, four), add_pair<3>(sums[n + 3], columns, four);
    }
  }
}

INLINE Ints pair_up(Ints first, Ints second) { return Ints(vuzp1q_s16(Shorts(first), Shorts(second))); }
