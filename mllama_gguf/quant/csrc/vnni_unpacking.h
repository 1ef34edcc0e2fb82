// Faster unpackers for the formats that need no table, which work on both rows of a stack at once.

// The vector whose i-th lane is f(i) for each row.
template <class Lane>
INLINE StackInts both_rows(Lane f) {
  return StackInts{f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)};
}

INLINE StackBytes read32(Blocks blocks, int at) {
  return stack([&](int row) { return read<Bytes>(blocks[row] + at); });
}

INLINE StackBytes repeat16(Blocks blocks, int at) {
  const __m512i first = _mm512_maskz_broadcast_i32x4(0xffff, read<__m128i>(blocks[0] + at));
  return StackBytes(_mm512_mask_broadcast_i32x4(first, 0xff00, read<__m128i>(blocks[1] + at)));
}

// The two float16 at `at`, alternating.
INLINE StackFloats two_halves(Blocks blocks, int at) {
  const auto both = [&](int row) { return _mm256_set1_epi32(read<int32_t>(blocks[row] + at)); };
  return _mm512_maskz_cvtph_ps(0xffff, _mm256_blend_epi32(both(0), both(1), 0xf0));
}

INLINE StackFloats evens(StackFloats values) { return _mm512_maskz_moveldup_ps(0xffff, values); }
INLINE StackFloats odds(StackFloats values) { return _mm512_maskz_movehdup_ps(0xffff, values); }

INLINE StackBytes field(StackBytes bytes, int bits, int from, int to = 0) {
  const StackPairs pairs = StackPairs(bytes);
  return StackBytes(from > to ? pairs >> (from - to) : pairs << (to - from)) & uint8_t(((1 << bits) - 1) << to);
}

// d times the int8 of each span of the i-th Weights, out of a block's sixteen. At the top of a lane it keeps its sign.
INLINE StackFloats span_factors(StackFloats d, StackBytes sixteen, int i) {
  const StackInts places = both_rows([&](int lane) { return (8 * i + span_in<16>(lane)) << 24 | 0x808080; });
  return d * 0x1p-24f * to_floats(StackInts(shuffle(sixteen, StackBytes(places))));
}

// Of 32 bytes that hold fields of spans of 16, the i-th word of each lane's span.
INLINE StackInts span_words(StackBytes bytes, int i) {
  const StackInts firsts = {0, 0, 0, 0, 4, 4, 4, 4, 8, 8, 8, 8, 12, 12, 12, 12};
  return StackInts(_mm512_maskz_permutexvar_epi32(0xffff, __m512i(firsts + i), __m512i(bytes)));
}

// The same field of each byte of a lane, moved from bit from(lane) to bit `to`.
template <class From>
INLINE StackBytes lane_field(StackInts words, int bits, From from, int to = 0) {
  const StackInts turns = both_rows([&](int lane) { return (from(lane) - to) & 31; });
  return StackBytes(_mm512_maskz_rorv_epi32(0xffff, __m512i(words), __m512i(turns))) & uint8_t(((1 << bits) - 1) << to);
}

// The i-th word of each span, from 32 bytes that hold two bits of 128 weights.
INLINE StackBytes two_bits(StackBytes bytes, int i, int to = 0) {
  return lane_field(span_words(bytes, i), 2, [](int lane) { return lane % 4 * 2; }, to);
}

template <>
struct Unpacker<Q2_K> {
  const Blocks blocks;

  INLINE void get(int i, WeightsOf<Q2_K>& w) const {
    UNROLL for (int j = 0; j < 4; ++j) w.quants[j] = two_bits(read32(blocks, 16 + 32 * i), j);
    w.factors[0] = span_factors(evens(two_halves(blocks, 80)), field(repeat16(blocks, 0), 4, 0), i);
    w.factors[1] = span_factors(odds(two_halves(blocks, 80)), field(repeat16(blocks, 0), 4, 4), i);
  }
};

template <>
struct Unpacker<Q3_K> {
  const Blocks blocks;

  INLINE void get(int i, WeightsOf<Q3_K>& w) const {
    UNROLL for (int j = 0; j < 4; ++j) {
      w.quants[j] = two_bits(read32(blocks, 32 + 32 * i), j) |
                    lane_field(span_words(read32(blocks, 0), j), 1, [&](int lane) { return 4 * i + lane % 4; }, 2);
    }
    const auto words = [&](auto first) LAMBDA {
      const StackInts places = both_rows([&](int lane) { return 0x03020100 + 0x01010101 * (first(lane) - 94); });
      return StackInts(shuffle(repeat16(blocks, 94), StackBytes(places)));
    };
    const StackInts low = words([](int lane) { return 96 + lane % 2 * 4; }), high = words([](int) { return 104; });
    const StackBytes six = lane_field(low, 4, [](int lane) { return lane % 4 / 2 * 4; }) |
                           lane_field(high, 2, [](int lane) { return lane % 4 * 2; }, 4);
    w.factors[0] = span_factors(odds(two_halves(blocks, 106)), six - 32, i);
  }
};

template <>
struct Unpacker<Q6_K> {
  const Blocks blocks;

  INLINE void get(int i, WeightsOf<Q6_K>& w) const {
    const __m512i first = read<__m512i>(blocks[0] + 64 * i), second = read<__m512i>(blocks[1] + 64 * i);
    const StackInts firsts = {0, 8, 0, 8, 4, 12, 4, 12, 16, 24, 16, 24, 20, 28, 20, 28};
    UNROLL for (int j = 0; j < 4; ++j) {
      const StackInts low = StackInts(_mm512_permutex2var_epi32(first, __m512i(firsts + j), second));
      w.quants[j] =
          lane_field(low, 4, [](int lane) { return lane % 4 / 2 * 4; }) | two_bits(read32(blocks, 128 + 32 * i), j, 4);
    }
    w.factors[0] = span_factors(odds(two_halves(blocks, 206)), repeat16(blocks, 192), i);
  }
};

// Gives out[i] the i-th word of each span of Q4_K's or Q5_K's nibbles. Two spans share those bytes, and both get them.
INLINE void nibble_words(Blocks blocks, int at, StackInts* out) {
  const StackInts halves = {0, 1, 2, 3, 8, 9, 10, 11, 16, 17, 18, 19, 24, 25, 26, 27};
  const StackInts firsts = {0, 0, 4, 4, 8, 8, 12, 12, 16, 16, 20, 20, 24, 24, 28, 28};
  UNROLL for (int half = 0; half < 8; half += 4) {
    __m512i rows[2];
    UNROLL for (int row = 0; row < 2; ++row) {
      const uint8_t* bytes = blocks[row] + at;
      rows[row] = _mm512_permutex2var_epi32(read<__m512i>(bytes), __m512i(halves + half), read<__m512i>(bytes + 64));
    }
    UNROLL for (int i = 0; i < 4; ++i) {
      out[half + i] = StackInts(_mm512_permutex2var_epi32(rows[0], __m512i(firsts + i), rows[1]));
    }
  }
}

// Sets the factors of Q4_K or Q5_K, with the scales of odd spans divided by `Odd`.
// Spans 0 to 3 have their six bits in one byte. The rest have four in one byte, and two at the top of another.
template <int Odd, class W>
INLINE void set_six_bit_factors(Blocks blocks, W& w) {
  const auto join = [&](int first, int mask, auto weights) LAMBDA {
    const StackInts places = both_rows([&](int i) { return i < 4 ? first + i : (first + i - 4) << 8 | (8 + i); });
    const StackInts fields = StackInts(shuffle(repeat16(blocks, 0), StackBytes(places))) &
                             both_rows([&](int i) { return i < 4 ? 63 : mask; });
    return to_floats(StackInts(_mm512_maddubs_epi16(__m512i(fields), __m512i(both_rows(weights)))));
  };
  // `join` gives multiples, which this undoes.
  const StackFloats d = two_halves(blocks, 0) * (1 / to_floats(both_rows([](int i) { return i % 2 ? 16 : 4 * Odd; })));
  w.factors[0] = evens(d) * join(4, 0xc00f, [](int i) { return (i < 4 ? 4 : 0x0104) * (i % 2 ? 1 : Odd); });
  w.factors[1] = odds(d) * join(8, 0xc0f0, [](int i) { return i < 4 ? 16 : 0x0401; });
}

// A high nibble stays in its place, and its scale makes up for that.
template <>
struct Unpacker<Q4_K> {
  const Blocks blocks;

  INLINE void get(int, WeightsOf<Q4_K>& w) const {
    StackInts words[8];
    nibble_words(blocks, 16, words);
    const StackInts masks = both_rows([](int lane) { return int(0x0f0f0f0fu << lane % 2 * 4); });
    UNROLL for (int j = 0; j < 8; ++j) w.quants[j] = StackBytes(words[j] & masks);
    set_six_bit_factors<16>(blocks, w);
  }
};

template <>
struct Unpacker<Q5_K> {
  const Blocks blocks;

  INLINE void get(int, WeightsOf<Q5_K>& w) const {
    StackInts words[8];
    nibble_words(blocks, 48, words);
    UNROLL for (int j = 0; j < 8; ++j) {
      const auto word = [&](int row) { return _mm_cvtsi32_si128(read<int32_t>(blocks[row] + 16 + 4 * j)); };
      const __m512i high =
          _mm512_mask_broadcastd_epi32(_mm512_maskz_broadcastd_epi32(0xffff, word(0)), 0xff00, word(1));
      w.quants[j] = lane_field(words[j], 4, [](int lane) { return lane % 2 * 4; }) |
                    lane_field(StackInts(high), 1, [](int lane) { return lane; }, 4);
    }
    set_six_bit_factors<1>(blocks, w);
  }
};

template <>
struct Unpacker<Q8_0> {
  const Blocks blocks;

  INLINE void get(int i, WeightsOf<Q8_0>& w) const {
    const int start = i * Q8_0::size / 2;
    into_lanes<16>(w.quants, [&](int at) LAMBDA { return read32(blocks, start + at / 32 * 34 + 2) ^ kSignedZero; });
    // The four scales are halves 0 and 17 of a row's first 64 bytes, and 2 and 19 of the next.
    const auto halves = [&](int row) LAMBDA {
      const uint8_t* bytes = blocks[row] + start;
      return _mm512_mask_blend_epi32(0x0202, read<__m512i>(bytes), read<__m512i>(bytes + 64));
    };
    const StackPairs places = {0, 17, 2, 19, 0, 17, 2, 19, 32, 49, 34, 51, 32, 49, 34, 51};
    const __m512i scales = _mm512_permutex2var_epi16(halves(0), __m512i(places), halves(1));
    w.factors[0] = _mm512_maskz_cvtph_ps(0xffff, read<__m256i>(&scales));
  }
};

template <>
struct Unpacker<TQ1_0> {
  const Blocks blocks;

  INLINE void get(int, WeightsOf<TQ1_0>& w) const {
    const auto bytes = [&](int row) { return _mm512_maskz_loadu_epi32(0x1fff, blocks[row]); };
    const StackInts rows = {0, 0, 0, 0, 0, 0, 0, 0, 16, 16, 16, 16, 16, 16, 16, 16};
    UNROLL for (int j = 0; j < 8; ++j) {
      const StackInts places = rows + both_rows([&](int lane) { return TQ1_0::place(32 * lane + 4 * j) / 4; });
      const StackInts powers = both_rows([&](int lane) { return TQ1_0::power(32 * lane + 4 * j); });
      const __m512i words = _mm512_permutex2var_epi32(bytes(0), __m512i(places), bytes(1));
      w.quants[j] = StackBytes(TQ1_0::digits(StackPairs(words), StackPairs(powers)));
    }
    w.factors[0] = odds(two_halves(blocks, 50));
  }
};

template <>
struct Unpacker<TQ2_0> {
  const Blocks blocks;

  INLINE void get(int, WeightsOf<TQ2_0>& w) const {
    const __m512i first = read<__m512i>(blocks[0]), second = read<__m512i>(blocks[1]);
    const StackInts firsts = {0, 0, 0, 0, 8, 8, 8, 8, 16, 16, 16, 16, 24, 24, 24, 24};
    UNROLL for (int j = 0; j < 8; ++j) {
      const StackInts words = StackInts(_mm512_permutex2var_epi32(first, __m512i(firsts + j), second));
      w.quants[j] = lane_field(words, 2, [](int lane) { return lane % 4 * 2; });
    }
    w.factors[0] = odds(two_halves(blocks, 62));
  }
};

// In Q5_0 and Q5_1, each of the file's blocks ends with a word of fifth bits and 16 bytes of nibbles.
template <class F>
struct Unpacker<F, std::enable_if_t<std::is_same_v<F, Q5_0> || std::is_same_v<F, Q5_1>>> {
  const EachRow<F> rows;

  INLINE explicit Unpacker(Blocks blocks) : rows(blocks) {}

  INLINE void get(int, WeightsOf<F>& w) const {
    StackBytes low[4], high[4];
    rows.read_words(low, [](int span) { return (span + 1) * F::size / 8 - 16; });
    rows.read_words(high, [](int span) { return (span + 1) * F::size / 8 - 20; });
    UNROLL for (int j = 0; j < 8; ++j) {
      const StackInts places = both_rows([&](int lane) { return (lane % 4 * 4 + j / 2) * 0x01010101; });
      const __m512i bits = __m512i(shuffle(high[0], StackBytes(places))),
                    nibbles = __m512i(field(low[j % 4], 4, j / 4 * 4));
      const __mmask64 set = _mm512_test_epi8_mask(bits, _mm512_set1_epi32(0x08040201u << j % 2 * 4));
      w.quants[j] = StackBytes(_mm512_mask_add_epi8(nibbles, set, nibbles, _mm512_set1_epi8(16)));
    }
    rows.set_factors(0, w);
  }
};
