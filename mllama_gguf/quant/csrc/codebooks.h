// Unpackers for the IQ and FP4 formats, whose codes are rows of a table.

// The weights from `at` on, where the block's i-th row is table[code(i)].
template <class Row, class Code>
INLINE Bytes look_up(const Row* table, int at, const Code& code) {
  const auto row = [&](int i) { return table[code(at / int(sizeof(Row)) + i)]; };
  return Bytes(from_loads<std::conditional_t<sizeof(Row) == 8, Longs, Words>>(row));
}

// Loading a lane from memory costs less than extracting it from a register.
template <class T>
INLINE void keep_in_memory(T& lanes) {
  asm("" : "+m"(lanes));
}

INLINE Bytes flip(Bytes values, uint32_t signs, int at) { return (values ^ spread(signs, at)) - spread(signs, at); }

// Gives each byte of 7 sign bits an 8th that makes its count even.
INLINE Words with_parity(Words signs) {
  Words parity = signs ^ signs >> 4;
  parity ^= parity >> 2;
  return signs | ((parity ^ parity >> 1) & 0x01010101) << 7;
}

// The 32 signs of each lane, from four sets of 7 bits in a row.
INLINE Words four_sevens(Words bits) {
  return with_parity((bits & 127) | (bits << 1 & 127 << 8) | (bits << 2 & 127 << 16) | (bits << 3 & 127 << 24));
}

// out[i] = d * (2 n + 1), for the i-th of `Count` nibbles n.
template <int Count>
INLINE void fill_odd(float (&out)[Count], Floats d, const uint8_t* nibbles) {
  UNROLL for (int i = 0; i < Count; i += kLanes) {
    const Words shifts = from_lanes<Words>([&](int lane) { return (i + lane) % 8 * 4; });
    write(out + i, d * to_floats(Ints((read<uint32_t>(nibbles + i / 8 * 4) + Words{}) >> shifts & 15) * 2 + 1));
  }
}

// The codes of IQ1_S and IQ1_M. For each 32 weights, four bytes have their low bits, and 16 bits their high three,
// `stride` bits apart.
struct ElevenBits {
  uint32_t codes[4][8];

  INLINE ElevenBits(const uint8_t* low, const uint8_t* high, int stride) {
    UNROLL for (int i = 0; i < 8; i += kLanes) {
      const Words lows = read<Words>(low + 4 * i), highs = widen_words(high + 2 * i) << 8;
      UNROLL for (int j = 0; j < 4; ++j) write(codes[j] + i, (lows >> 8 * j & 255) | (highs >> stride * j & 0x700));
    }
    keep_in_memory(codes);
  }
  INLINE uint32_t operator()(int i) const { return codes[i % 4][i / 4]; }
};

// In eighths: the values plus 1/8, or minus it where `down` is all ones.
INLINE Bytes nudge(Bytes values, Bytes down) {
  return (Bytes(Pairs(values) << 3) & 0xf8) + (down | 1);
}

// Such a format takes far longer to unpack than to read and multiply.
template <int Size, int Span>
struct Codebook : Format<Size, Span, kSigned> {
  INLINE explicit Codebook(const uint8_t* block) : Format<Size, Span, kSigned>(block) {}
};

template <class F>
constexpr bool kIsCodebook = std::is_base_of_v<Codebook<F::size, F::span>, F>;

struct IQ1_S : Codebook<50, 32> {
  const ElevenBits code;

  INLINE explicit IQ1_S(const uint8_t* block) : Codebook(block), code(block + 2, block + 34, 3) {
    UNROLL for (int i = 0; i < spans; i += kLanes) {
      write(scales + i, splat_half(block) / 8 * to_floats(Ints((widen_words(block + 34 + 2 * i) >> 11 & 14) | 1)));
    }
  }
  INLINE Bytes quants(int at) const {
    const int word = read<int16_t>(block + 34 + at / 32 * 2);
    return nudge(look_up(tables.iq1_s, at, code), Bytes((word >> 15) + Ints{}));
  }
};

struct IQ1_M : Codebook<56, 16> {
  const ElevenBits code;

  INLINE explicit IQ1_M(const uint8_t* block) : Codebook(block), code(block, block + 32, 4) {
    uint16_t d = 0;
    UNROLL for (int i = 0; i < 4; ++i) d |= block[49 + 2 * i] >> 4 << 4 * i;
    fill_with(scales, splat_half(&d) / 8,
              [&](int i) { return (read<uint16_t>(block + 48 + i / 4 * 2) >> i % 4 * 3 & 7) * 2 + 1; });
  }
  INLINE Bytes quants(int at) const {
    const uint32_t word = read<uint16_t>(block + 32 + at / 32 * 2);
    const Words signs = from_lanes<Words>([&](int i) { return 8 << (at % 32 + 4 * i) / 8 * 4; });
    return nudge(look_up(tables.iq1_s, at, code), Bytes((word & signs) == signs));
  }
};

struct IQ2_XXS : Codebook<66, 32> {
  uint32_t signs[16];  // The odd ones are used.

  INLINE explicit IQ2_XXS(const uint8_t* block) : Codebook(block) {
    fill_with(scales, splat_half(block) / 8, [&](int i) { return block[9 + 8 * i] >> 3 | 1; });
    UNROLL for (int i = 0; i < 16; i += kLanes) write(signs + i, four_sevens(read<Words>(block + 2 + 4 * i)));
    keep_in_memory(signs);
  }
  INLINE Bytes quants(int at) const {
    const auto code = [&](int i) { return block[2 + at / 32 * 8 + i % 4]; };
    return flip(look_up(tables.iq2_xxs, at, code), signs[at / 32 * 2 + 1], at);
  }
};

struct IQ2_XS : Codebook<74, 16> {
  uint32_t signs[16];  // The even ones are used.

  INLINE explicit IQ2_XS(const uint8_t* block) : Codebook(block) {
    fill_odd(scales, splat_half(block) / 8, block + 66);
    UNROLL for (int i = 0; i < 16; i += kLanes) {
      const Words words = read<Words>(block + 2 + 4 * i);
      const Longs two = Longs((words >> 9 & 127) | (words >> 17 & 127 << 8));
      write(signs + i, with_parity(Words(two | two >> 16)));
    }
    keep_in_memory(signs);
  }
  INLINE Bytes quants(int at) const {
    const auto code = [&](int i) { return read<uint16_t>(block + 2 + 2 * i) & 511; };
    return flip(look_up(tables.iq2_xs, at, code), signs[at / 32 * 2], at);
  }
};

struct IQ2_S : Codebook<82, 16> {
  INLINE explicit IQ2_S(const uint8_t* block) : Codebook(block) { fill_odd(scales, splat_half(block) / 8, block + 74); }
  INLINE Bytes quants(int at) const {
    const auto code = [&](int i) { return block[2 + i] | (block[66 + i / 4] >> i % 4 * 2 & 3) << 8; };
    return flip(look_up(tables.iq2_s, at, code), read<uint32_t>(block + 34 + at / 32 * 4), at);
  }
};

struct IQ3_XXS : Codebook<98, 32> {
  uint32_t signs[8];

  INLINE explicit IQ3_XXS(const uint8_t* block) : Codebook(block) {
    UNROLL for (int i = 0; i < spans; i += kLanes) {
      const Words words = read<Words>(block + 66 + 4 * i);
      write(scales + i, splat_half(block) / 4 * to_floats(Ints(words >> 27 | 1)));
      write(signs + i, four_sevens(words));
    }
    keep_in_memory(signs);
  }
  INLINE Bytes quants(int at) const {
    const auto code = [&](int i) { return block[2 + i]; };
    return flip(look_up(tables.iq3_xxs, at, code), signs[at / 32], at);
  }
};

struct IQ3_S : Codebook<110, 32> {
  INLINE explicit IQ3_S(const uint8_t* block) : Codebook(block) { fill_odd(scales, splat_half(block), block + 106); }
  INLINE Bytes quants(int at) const {
    const auto code = [&](int i) { return block[2 + i] | (block[66 + i / 8] << (8 - i % 8) & 256); };
    return flip(look_up(tables.iq3_s, at, code), read<uint32_t>(block + 74 + at / 32 * 4), at);
  }
};

struct IQ4_NL : Nibbles<IQ4_NL, 8 * 18, kSigned, 32, 2> {
  INLINE explicit IQ4_NL(const uint8_t* block) : Nibbles(block) { gather(scales, 0); }
  static INLINE Bytes table() { return repeat16(tables.iq4_nl); }
};

struct IQ4_XS : Nibbles<IQ4_XS, 136, kSigned, kBlock, 8> {
  INLINE explicit IQ4_XS(const uint8_t* block) : Nibbles(block) {
    UNROLL for (int i = 0; i < spans; i += kLanes) {
      const Words steps = from_lanes<Words>([&](int lane) { return 2 * (i + lane); });
      const Words low = (read<uint32_t>(block + 4) + Words{}) >> 2 * steps;
      const Words high = (read<uint16_t>(block + 2) * 16 + Words{}) >> steps;
      write(scales + i, splat_half(block) * to_floats(Ints((low & 15) | (high & 48)) - 32));
    }
  }
  static INLINE Bytes table() { return repeat16(tables.iq4_nl); }
};

struct MXFP4 : Nibbles<MXFP4, 8 * 17, kSigned, 32, 1> {
  INLINE explicit MXFP4(const uint8_t* block) : Nibbles(block) {
    UNROLL for (int i = 0; i < spans; i += kLanes) {
      const Ints exponents = from_lanes<Ints>([&](int lane) { return *own(32 * (i + lane)); });
      write(scales + i, exponents < 2 ? (exponents + 1) << 21 : (exponents - 1) << 23);  // Two are subnormal.
    }
  }
  static INLINE Bytes table() { return repeat16(tables.mxfp4); }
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
