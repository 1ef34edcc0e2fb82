// Unpackers that take fewer instructions than the shared way, since they transpose the bytes while those are packed.

// An odd field stays in its place, and its scale makes up for that.
template <>
struct Unpacker<Q2_K> {
  const Blocks blocks;

  INLINE void get(int i, WeightsOf<Q2_K>& w) const {
    const uint8_t* block = blocks[0];
    const Pairs packed = read<Pairs>(block + 16 + 32 * i);
    const __m256 low = __m256(packed), high = __m256(packed >> 4);
    const __m256 words[4] = {_mm256_shuffle_ps(low, high, 0x00), _mm256_shuffle_ps(low, high, 0x55),
                             _mm256_shuffle_ps(low, high, 0xaa), _mm256_shuffle_ps(low, high, 0xff)};
    const Words fields = from_lanes<Words>([](int lane) { return 0x03030303 << lane % 2 * 2; });
    UNROLL for (int j = 0; j < 4; ++j) w.quants[j] = Bytes(Words(words[j]) & fields);

    const Words places = from_lanes<Words>([&](int lane) { return 0x80808000 | (8 * i + span_in<16>(lane)); });
    const Ints both = Ints(shuffle(repeat16(block), Bytes(places)));
    const Floats undone = from_lanes<Floats>([](int lane) { return lane % 2 ? 0.25f : 1; });
    w.factors[0] = splat_half(block + 80) * undone * to_floats(both & 15);
    w.factors[1] = splat_half(block + 82) * to_floats(both >> 4);
  }
};

// Q4_K's scales or mins, with span(lane) in each lane, each times 4 or 16.
// Spans 0 to 3 have their six bits in one byte. The rest have four in one byte, and two at the top of another.
template <bool Mins, class Span>
INLINE Floats six_bit_factors(const uint8_t* block, Span span) {
  const auto each = [&](int low, int high, int step = 0) LAMBDA {
    return from_lanes<Words>([&](int lane) { return (span(lane) < 4 ? low : high) + span(lane) % 4 * step; });
  };
  const Words places = Mins ? each(0x0808, 0x080c, 0x0101) : each(0x0404, 0x040c, 0x0101);
  const Bytes fields = shuffle(repeat16(block), Bytes(places)) & Bytes(each(63, Mins ? 0xc0f0 : 0xc00f));
  const Ints sixes = Ints(_mm256_maddubs_epi16(__m256i(fields), __m256i(Mins ? each(16, 0x0401) : each(4, 0x0104))));
  return splat_half(block + 2 * Mins) * to_floats(sixes);
}

template <>
struct Unpacker<Q4_K> {
  const Blocks blocks;

  INLINE void get(int, WeightsOf<Q4_K>& w) const {
    UNROLL for (int half = 0; half < 2; ++half) {
      const auto pairs = [&](int first) LAMBDA {
        return __m256i(read_sixteens([&](int, int lane) { return blocks[0] + 16 * (1 + lane + first + half); }));
      };
      const __m256i words[2] = {_mm256_unpacklo_epi32(pairs(0), pairs(2)), _mm256_unpackhi_epi32(pairs(0), pairs(2))};
      UNROLL for (int i = 0; i < 2; ++i) {
        const __m256i low = __m256i(Bytes(words[i]) & 15), high = __m256i(Bytes(Pairs(words[i]) >> 4) & 15);
        w.quants[4 * half + 2 * i] = Bytes(_mm256_unpacklo_epi32(low, high));
        w.quants[4 * half + 2 * i + 1] = Bytes(_mm256_unpackhi_epi32(low, high));
      }
    }
    const auto span = [](int lane) { return lane; };
    w.factors[0] = six_bit_factors<false>(blocks[0], span) / 4;
    w.factors[1] = six_bit_factors<true>(blocks[0], span) / 16;
  }
};

// For one token it pays to leave more of the transposing to the activations and the sums.
template <>
struct OneToken<Q4_K> {
  static INLINE Floats in_lanes(Floats total) {
    return _mm256_permutevar8x32_ps(total, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
  }

  // Lanes hold the even spans and then the odd ones. So do vectors, each with half of four spans in each half.
  static INLINE void rearrange(Activations<32>& x) {
    const __m256i order = _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7);
    UNROLL for (int i = 0; i < 4; ++i) {
      const Bytes a = Bytes(_mm256_permutevar8x32_epi32(__m256i(x.quants[i]), order));
      const Bytes b = Bytes(_mm256_permutevar8x32_epi32(__m256i(x.quants[4 + i]), order));
      x.quants[i] = side_by_side(a, b, 0), x.quants[4 + i] = side_by_side(a, b, 1);
    }
    x.scales = _mm256_permutevar8x32_ps(x.scales, order) / 4;  // Undoes the factors of `six_bit_factors`.
    x.minus_sums = _mm256_permutevar8x32_ps(x.minus_sums, order) / 16;
  }

  static INLINE void add(Blocks blocks, const Activations<32>* x, Floats* total) {
    const uint8_t* block = blocks[0];
    Bytes packed[4];
    UNROLL for (int i = 0; i < 4; ++i) packed[i] = read<Bytes>(block + 16 + 32 * i);
    transpose(packed);
    Partial even = {}, odd = {};
    UNROLL for (int i = 0; i < 4; ++i) {
      even = accumulate<15>(even, packed[i] & 15, x->quants[i]);
      odd = accumulate<15>(odd, Bytes(Pairs(packed[i]) >> 4) & 15, x->quants[4 + i]);
    }
    const Partial sums = Partial(_mm256_blend_epi32(__m256i(even), __m256i(odd), 0xf0)) +
                         Partial(_mm256_permute2x128_si256(__m256i(even), __m256i(odd), 0x21));

    const auto span = [](int lane) { return lane % 4 * 2 + lane / 4; };
    const Floats scales = six_bit_factors<false>(block, span), mins = six_bit_factors<true>(block, span);
    const Ints products = add_partial(kEmptySum + Ints{}, sums);
    *total = add_scaled(fma(mins, x->minus_sums, *total), products, scales, x->scales);
  }
};
