// GEMV for Q4_K, the commonest format, in three quarters of the instructions of the shared way. It transposes the bytes
// while they are packed.

template <>
struct Gemv<Q4_K> {
  static INLINE Floats in_lanes(Floats total) {
    return _mm256_permutevar8x32_ps(total, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
  }

  // Lanes hold the even spans and then the odd ones. So do vectors, each with half of four spans in each half.
  static INLINE void rearrange(Spans<32>& x) {
    const __m256i order = _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7);
    UNROLL for (int i = 0; i < 4; ++i) {
      const Bytes a = Bytes(_mm256_permutevar8x32_epi32(__m256i(x.quants[i]), order));
      const Bytes b = Bytes(_mm256_permutevar8x32_epi32(__m256i(x.quants[4 + i]), order));
      x.quants[i] = side_by_side(a, b, 0), x.quants[4 + i] = side_by_side(a, b, 1);
    }
    x.scales = _mm256_permutevar8x32_ps(x.scales, order) / 4;  // Undoes the factors of `join`.
    x.offsets = _mm256_permutevar8x32_ps(x.offsets, order) / 16;
  }

  static INLINE void add(const uint8_t* block, const Spans<32>* x, Floats& total) {
    Bytes packed[4];
    UNROLL for (int i = 0; i < 4; ++i) packed[i] = read<Bytes>(block + 16 + 32 * i);
    transpose(packed);
    Shorts even = {}, odd = {};
    UNROLL for (int i = 0; i < 4; ++i) {
      even = accumulate<15>(even, packed[i] & 15, x->quants[i]);
      odd = accumulate<15>(odd, Bytes(Pairs(packed[i]) >> 4) & 15, x->quants[4 + i]);
    }
    const Shorts sums = Shorts(_mm256_blend_epi32(__m256i(even), __m256i(odd), 0xf0)) +
                        Shorts(_mm256_permute2x128_si256(__m256i(even), __m256i(odd), 0x21));

    // Spans 0 to 3 have their six bits in one byte. The rest have four in one byte, and two at the top of another.
    const Bytes head = repeat16(block);
    const Words scale_bytes = {0x0404, 0x0606, 0x040c, 0x060e, 0x0505, 0x0707, 0x050d, 0x070f};
    const Words min_bytes = {0x0808, 0x0a0a, 0x080c, 0x0a0e, 0x0909, 0x0b0b, 0x090d, 0x0b0f};
    const Floats scales = splat_half(block) * join(head, scale_bytes, 0xc00f, 0x0104, 4);
    const Floats mins = splat_half(block + 2) * join(head, min_bytes, 0xc0f0, 0x0401, 16);
    const Floats products = to_floats(Ints(_mm256_madd_epi16(__m256i(sums), _mm256_set1_epi16(1))));
    total = fma(products, scales * x->scales, fma(mins, x->offsets, total));
  }

 private:
  // For each span, two bytes of the head, masked, weighted and added: `times` the six bits.
  static INLINE Floats join(Bytes head, Words bytes, uint32_t mask, uint32_t weights, uint32_t times) {
    const Words masks = {63, 63, mask, mask, 63, 63, mask, mask};
    const Words factors = {times, times, weights, weights, times, times, weights, weights};
    const Bytes fields = shuffle(head, Bytes(bytes)) & Bytes(masks);
    return to_floats(Ints(_mm256_maddubs_epi16(__m256i(fields), __m256i(factors))));
  }
};
