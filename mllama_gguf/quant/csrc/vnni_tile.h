// A whole token tile times a few rows, in vectors of 64 bytes: two tokens side by side, and a row's weights twice over.
// The results have the same bits as those of the shared way.

template <int Top, int Span>
struct Tile<Top, Span, kTileTokens,
            std::enable_if_t<Top != kSigned>> {  // No instruction of this width passes on a sign.
  using S = Spans<Span>;
  static constexpr int rows = 4;

  static INLINE void rearrange(S* x) {
    for (int n = 0; n < kTileTokens; n += 2) {
      Pair pair;
      for (int j = 0; j < Span / 4; ++j) pair.quants[j] = join(x[n].quants[j], x[n + 1].quants[j]);
      pair.scales = join(x[n].scales, x[n + 1].scales), pair.offsets = join(x[n].offsets, x[n + 1].offsets);
      write(x + n, pair);
    }
  }

  static INLINE void add(const S* w, const S* tile, int64_t count, Floats (&out)[rows][kTileTokens]) {
    const Pair* x = reinterpret_cast<const Pair*>(tile);
    wide::Floats totals[rows][2] = {};
    for (int64_t i = 0; i < count; ++i, ++w, x += 2) {
      __m512i sums[rows][2] = {};
      UNROLL for (int j = 0; j < Span / 4; ++j) {
        const __m512i pairs[2] = {in_order(x[0].quants[j]), in_order(x[1].quants[j])};
        UNROLL for (int r = 0; r < rows; ++r) {
          const __m512i weights = twice(w[r * count].quants[j]);
          UNROLL for (int n = 0; n < 2; ++n) sums[r][n] = in_order(_mm512_dpbusd_epi32(sums[r][n], weights, pairs[n]));
        }
      }
      UNROLL for (int r = 0; r < rows; ++r) {
        const auto scales = wide::Floats(twice(w[r * count].scales)),
                   offsets = wide::Floats(twice(w[r * count].offsets));
        UNROLL for (int n = 0; n < 2; ++n) {
          wide::Floats& total = totals[r][n];
          total = wide::fma(offsets, wide::Floats(x[n].offsets), total);
          total = wide::fma(wide::to_floats(wide::Ints(sums[r][n])), scales * wide::Floats(x[n].scales), total);
        }
      }
    }
    UNROLL for (int r = 0; r < rows; ++r) { UNROLL for (int n = 0; n < 2; ++n) write(&out[r][2 * n], totals[r][n]); }
  }

 private:
  struct Pair {
    __m512i quants[Span / 4], scales, offsets;
  };

  template <class Vector>
  static INLINE __m512i twice(Vector half) {
    return _mm512_maskz_broadcast_i64x4(0xff, __m256i(half));
  }

  template <class Vector>
  static INLINE __m512i join(Vector low, Vector high) {
    return _mm512_mask_broadcast_i64x4(twice(low), 0xf0, __m256i(high));
  }
};
