// GEMV for Q4_K, the commonest format, in vectors of 64 bytes. Each span has two lanes. At first a vector is one row's:
// both lanes gather products, the even one has the scale and the odd one the min. Then each row gets one of the lanes.

template <>
struct RowPair<Q4_K> {
  wide::Floats total = {};

  static INLINE void rearrange(Spans<32>& spans) {
    Token x;
    for (int span = 0; span < 8; ++span) {
      for (int i = 0; i < 8; ++i) x.quants[i / 2][2 * span + i % 2] = Words(spans.quants[i])[span];
      // These undo the factors of `sixes`, and that of a high nibble left in its place.
      x.factors[2 * span] = spans.scales[span] / (span % 2 ? 64 : 4);
      x.factors[2 * span + 1] = spans.offsets[span] / 16;
    }
    write(&spans, x);
  }

  INLINE Floats in_lanes(int row) const {
    return Floats(_mm512_maskz_cvtepi64_epi32(0xff, __m512i(wide::Longs(total) >> 32 * row)));
  }

  INLINE void add(const uint8_t* const (&rows)[2], int64_t, int64_t index, const Spans<32>* spans) {
    const Token& x = *reinterpret_cast<const Token*>(spans);
    wide::Floats sums[2], factors[2];  // The sums are integers, held as floats for the shuffles.
    UNROLL for (int i = 0; i < 2; ++i) {
      const uint8_t* block = rows[i] + index * Q4_K::size;
      read_ahead(block, Q4_K::size);
      const Words halves = read<uint32_t>(block) + Words{};
      sums[i] = wide::Floats(products(block, x));
      factors[i] = wide::to_floats(sixes(block)) * wide::widen_halves(&halves);
    }
    const wide::Ints joined = wide::Ints(evens(sums)) + wide::Ints(odds(sums));
    total = wide::fma(odds(factors), _mm512_maskz_movehdup_ps(0xffff, x.factors), total);
    total = wide::fma(wide::to_floats(joined), evens(factors) * _mm512_maskz_moveldup_ps(0xffff, x.factors), total);
  }

 private:
  struct Token {
    wide::Words quants[4];
    wide::Floats factors;
  };

  // The even or the odd lanes of both rows, alternating.
  static INLINE wide::Floats evens(const wide::Floats (&x)[2]) { return _mm512_mask_moveldup_ps(x[0], 0xaaaa, x[1]); }
  static INLINE wide::Floats odds(const wide::Floats (&x)[2]) { return _mm512_mask_movehdup_ps(x[1], 0x5555, x[0]); }

  static INLINE __m512i products(const uint8_t* block, const Token& x) {
    const __m512i first = read<__m512i>(block + 16), second = read<__m512i>(block + 80);
    const wide::Longs pieces = {0, 0, 4, 4, 8, 8, 12, 12};
    const wide::Longs nibbles = 0x0f0f0f0f0f0f0f0f * wide::Longs{1, 16, 1, 16, 1, 16, 1, 16};
    __m512i sums = {};
    UNROLL for (int i = 0; i < 4; ++i) {
      const __m512i packed = _mm512_permutex2var_epi64(first, __m512i(pieces + i), second);
      sums = _mm512_dpbusd_epi32(sums, packed & __m512i(nibbles), __m512i(x.quants[i]));
    }
    return sums;
  }

  static INLINE __m512i by_half(uint64_t low, uint64_t high) {
    return __m512i(wide::Longs{low, low, low, low, high, high, high, high});
  }

  // Four times each scale, and sixteen times each min. Spans 0 to 3 have their six bits in one byte. The rest have
  // four in one byte, and two at the top of another.
  static INLINE wide::Ints sixes(const uint8_t* block) {
    const wide::Words bytes = {4, 8, 5, 9, 6, 10, 7, 11, 0x40c, 0x80c, 0x50d, 0x90d, 0x60e, 0xa0e, 0x70f, 0xb0f};
    const __m512i head = _mm512_maskz_broadcast_i32x4(0xffff, read<__m128i>(block));
    const __m512i fields = _mm512_shuffle_epi8(head, __m512i(bytes)) & by_half(0x3f'0000003f, 0xc0f0'0000c00f);
    return wide::Ints(_mm512_maddubs_epi16(fields, by_half(0x10'00000004, 0x0401'00000104)));
  }
};
