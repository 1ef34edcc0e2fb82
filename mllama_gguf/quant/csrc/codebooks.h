// Unpackers for the IQ and FP4 formats, whose codes are rows of a table.

// The weights from `at` on, where the block's i-th row is table[code(i)].
template <class Row, class Code>
INLINE Bytes look_up(const Row* table, int at, Code code) {
  const auto row = [&](int i) { return table[code(at / int(sizeof(Row)) + i)]; };
  if constexpr (sizeof(Row) == 8) return Bytes(from_lanes<Longs>(row));
  else return Bytes(from_lanes<Words>(row));
}

INLINE Bytes flip(Bytes values, uint32_t signs, int at) { return (values ^ spread(signs, at)) - spread(signs, at); }

// Four sets of 7 sign bits, `stride` bits apart, each with an 8th that makes its count even.
INLINE uint32_t with_parity(uint64_t bits, int stride) {
  uint32_t signs = 0;
  UNROLL for (int i = 0; i < 4; ++i) signs |= (bits >> stride * i & 127) << 8 * i;
  uint32_t parity = signs ^ signs >> 4;
  parity ^= parity >> 2;
  return signs | ((parity ^ parity >> 1) & 0x01010101) << 7;
}

// 2 n + 1, for the i-th nibble n.
INLINE int odd_nibble(const uint8_t* bytes, int i) {
  return (bytes[i / 2] >> i % 2 * 4 & 15) * 2 + 1;
}

// In eighths: the values plus 1/8, or minus it where `down` is all ones.
INLINE Bytes nudge(Bytes values, Bytes down) {
  return (Bytes(Pairs(values) << 3) & 0xf8) + (down | 1);
}

struct IQ1_S : Format<50, 32, kSigned> {
  INLINE explicit IQ1_S(const uint8_t* block) : Format(block) {
    UNROLL for (int i = 0; i < spans; i += kLanes) {
      write(scales + i, splat_half(block) / 8 * to_floats(Ints((widen_words(block + 34 + 2 * i) >> 11 & 14) | 1)));
    }
  }
  INLINE Bytes quants(int at) const {
    const int word = read<int16_t>(block + 34 + at / 32 * 2);
    const auto code = [&](int i) { return block[2 + i] | (word >> i % 4 * 3 & 7) << 8; };
    return nudge(look_up(tables.iq1_s, at, code), Bytes((word >> 15) + Ints{}));
  }
};

struct IQ1_M : Format<56, 16, kSigned> {
  INLINE explicit IQ1_M(const uint8_t* block) : Format(block) {
    uint16_t d = 0;
    UNROLL for (int i = 0; i < 4; ++i) d |= block[49 + 2 * i] >> 4 << 4 * i;
    fill_with(scales, splat_half(&d) / 8,
              [&](int i) { return (read<uint16_t>(block + 48 + i / 4 * 2) >> i % 4 * 3 & 7) * 2 + 1; });
  }
  INLINE Bytes quants(int at) const {
    const uint32_t word = read<uint16_t>(block + 32 + at / 32 * 2);
    const auto code = [&](int i) { return block[i] | (word >> i % 4 * 4 & 7) << 8; };
    const Words signs = from_lanes<Words>([&](int i) { return 8 << (at % 32 + 4 * i) / 8 * 4; });
    return nudge(look_up(tables.iq1_s, at, code), Bytes((word & signs) == signs));
  }
};

struct IQ2_XXS : Format<66, 32, kSigned> {
  INLINE explicit IQ2_XXS(const uint8_t* block) : Format(block) {
    fill_with(scales, splat_half(block) / 8, [&](int i) { return block[9 + 8 * i] >> 3 | 1; });
  }
  INLINE Bytes quants(int at) const {
    const uint8_t* group = block + 2 + at / 32 * 8;
    const auto code = [&](int i) { return group[i % 4]; };
    return flip(look_up(tables.iq2_xxs, at, code), with_parity(read<uint32_t>(group + 4), 7), at);
  }
};

struct IQ2_XS : Format<74, 16, kSigned> {
  INLINE explicit IQ2_XS(const uint8_t* block) : Format(block) {
    fill_with(scales, splat_half(block) / 8, [&](int i) { return odd_nibble(block + 66, i); });
  }
  INLINE Bytes quants(int at) const {
    const uint64_t words = read<uint64_t>(block + 2 + at / 32 * 8);
    const auto code = [&](int i) { return words >> i % 4 * 16 & 511; };
    return flip(look_up(tables.iq2_xs, at, code), with_parity(words >> 9, 16), at);
  }
};

struct IQ2_S : Format<82, 16, kSigned> {
  INLINE explicit IQ2_S(const uint8_t* block) : Format(block) {
    fill_with(scales, splat_half(block) / 8, [&](int i) { return odd_nibble(block + 74, i); });
  }
  INLINE Bytes quants(int at) const {
    const auto code = [&](int i) { return block[2 + i] | (block[66 + i / 4] >> i % 4 * 2 & 3) << 8; };
    return flip(look_up(tables.iq2_s, at, code), read<uint32_t>(block + 34 + at / 32 * 4), at);
  }
};

struct IQ3_XXS : Format<98, 32, kSigned> {
  INLINE explicit IQ3_XXS(const uint8_t* block) : Format(block) {
    UNROLL for (int i = 0; i < spans; i += kLanes) {
      write(scales + i, splat_half(block) / 4 * to_floats(Ints(read<Words>(block + 66 + 4 * i) >> 27 | 1)));
    }
  }
  INLINE Bytes quants(int at) const {
    const auto code = [&](int i) { return block[2 + i]; };
    return flip(look_up(tables.iq3_xxs, at, code), with_parity(read<uint32_t>(block + 66 + at / 32 * 4), 7), at);
  }
};

struct IQ3_S : Format<110, 32, kSigned> {
  INLINE explicit IQ3_S(const uint8_t* block) : Format(block) {
    fill_with(scales, splat_half(block), [&](int i) { return odd_nibble(block + 106, i); });
  }
  INLINE Bytes quants(int at) const {
    const auto code = [&](int i) { return block[2 + i] | (block[66 + i / 8] << (8 - i % 8) & 256); };
    return flip(look_up(tables.iq3_s, at, code), read<uint32_t>(block + 74 + at / 32 * 4), at);
  }
};

struct IQ4_NL : Format<8 * 18, 32, kSigned, 32> {
  INLINE explicit IQ4_NL(const uint8_t* block) : Format(block) { gather(scales, 0); }
  INLINE Bytes quants(int at) const { return shuffle(repeat16(tables.iq4_nl), nibbles(own(at) + 2, at)); }
};

struct IQ4_XS : Format<136, 32, kSigned> {
  INLINE explicit IQ4_XS(const uint8_t* block) : Format(block) {
    UNROLL for (int i = 0; i < spans; i += kLanes) {
      const Words steps = from_lanes<Words>([&](int lane) { return 2 * (i + lane); });
      const Words low = (read<uint32_t>(block + 4) + Words{}) >> 2 * steps;
      const Words high = (read<uint16_t>(block + 2) * 16 + Words{}) >> steps;
      write(scales + i, splat_half(block) * to_floats(Ints((low & 15) | (high & 48)) - 32));
    }
  }
  INLINE Bytes quants(int at) const { return shuffle(repeat16(tables.iq4_nl), nibbles(block + 8 + at / 32 * 16, at)); }
};

struct MXFP4 : Format<8 * 17, 32, kSigned, 32> {
  INLINE explicit MXFP4(const uint8_t* block) : Format(block) {
    UNROLL for (int i = 0; i < spans; i += kLanes) {
      const Ints exponents = from_lanes<Ints>([&](int lane) { return *own(32 * (i + lane)); });
      write(scales + i, exponents < 2 ? (exponents + 1) << 21 : (exponents - 1) << 23);  // Two are subnormal.
    }
  }
  INLINE Bytes quants(int at) const { return shuffle(repeat16(tables.mxfp4), nibbles(own(at) + 1, at)); }
};

struct NVFP4 : Format<4 * 36, 16, kSigned, 64> {
  INLINE explicit NVFP4(const uint8_t* block) : Format(block) {
    // Shifted into float16, whose exponent has a bias of 15 in place of 7.
    const SixteenBytes bytes = SixteenBytes(from_lanes<FourWords>([&](int i) { return read<uint32_t>(own(64 * i)); }));
    const SixteenBytes finite = bytes & 0x7f & SixteenBytes(bytes != 0x7f);
    uint16_t halves[spans];
    for (int i = 0; i < spans; ++i) halves[i] = finite[i] << 7;
    UNROLL for (int i = 0; i < spans; i += kLanes) write(scales + i, 128 * widen_halves(halves + i));
  }
  INLINE Bytes quants(int at) const {
    const Longs bytes =
        from_lanes<Longs>([&](int i) { return read<uint64_t>(own(at) + 4 + (at % 64 / 16 + i / 2) * 8); });
    const Longs shifts = from_lanes<Longs>([](int i) { return i % 2 * 4; });
    return shuffle(repeat16(tables.mxfp4), Bytes(bytes >> shifts) & 15);
  }
};
