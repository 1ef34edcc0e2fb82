// Unpackers for the uniform and K formats.

// Some formats decode their scales 16 bytes at a time, whatever kWidth is.
typedef uint32_t FourWords __attribute__((vector_size(16)));
typedef uint8_t SixteenBytes __attribute__((vector_size(16)));

// Q1_0 and Q2_0: each of the file's blocks is a float16 scale, and 16 bytes with the weights' fields in their order.
template <int Bits>
struct InOrder : Format<Bits * 36, 32, 15, 128 / Bits> {
  static constexpr int zero = 1;  // So the quant of a lone bit is 0 or 2.

  INLINE explicit InOrder(const uint8_t* block) : InOrder::Format(block) {
    const auto twice = [&](int i) { return read<uint16_t>(this->own(64 * i)) * 0x10001u; };
    const FourWords halves = from_lanes<FourWords>(twice);
    UNROLL for (int i = 0; i < this->spans; i += kLanes) {
      write(this->scales + i, widen_halves(reinterpret_cast<const char*>(&halves) + 2 * i));
    }
    this->centre(zero);
  }

  // The 32 bits from weight `at`'s on.
  INLINE uint32_t word(int at) const { return read<uint32_t>(this->own(at) + 2 + at % this->unit * Bits / 8); }

  INLINE Bytes quants(int at) const {
    if constexpr (Bits == 1) return spread(word(at / 32 * 32), at) & 2;
    const Words words = from_lanes<Words>([&](int i) { return word(at + i / 4 * 16); });
    const Words bytes = words >> from_lanes<Words>([](int i) { return i % 4 * 8; }) & 255;
    const Words nibbles = bytes | bytes << 12;
    return Bytes(nibbles | nibbles << 6) & 3;
  }
};

using Q1_0 = InOrder<1>;
using Q2_0 = InOrder<2>;

struct Q4_0 : Nibbles<Q4_0, 8 * 18, 15, 32, 2> {
  static constexpr int zero = 8;
  INLINE explicit Q4_0(const uint8_t* block) : Nibbles(block) { gather(scales, 0), centre(zero); }
};

struct Q4_1 : Nibbles<Q4_1, 8 * 20, 15, 32, 4> {
  INLINE explicit Q4_1(const uint8_t* block) : Nibbles(block) { gather(scales, 0), gather(mins, 2, -1); }
};

struct Q5_0 : Format<8 * 22, 32, 31, 32> {
  static constexpr int zero = 16;
  INLINE explicit Q5_0(const uint8_t* block) : Format(block) { gather(scales, 0), centre(zero); }
  INLINE Bytes quants(int at) const {
    return nibbles(own(at) + 6, at) | (spread(read<uint32_t>(own(at) + 2), at) & 16);
  }
};

struct Q5_1 : Format<8 * 24, 32, 31, 32> {
  INLINE explicit Q5_1(const uint8_t* block) : Format(block) { gather(scales, 0), gather(mins, 2, -1); }
  INLINE Bytes quants(int at) const {
    return nibbles(own(at) + 8, at) | (spread(read<uint32_t>(own(at) + 4), at) & 16);
  }
};

// Weights this exact lose most to the rounding of activations, and spans of 16 halve that loss.
struct Q8_0 : Format<8 * 34, 16, kSigned, 32> {
  INLINE explicit Q8_0(const uint8_t* block) : Format(block) { gather(scales, 0); }
  INLINE Bytes quants(int at) const { return read<Bytes>(own(at) + 2 + at % 32); }
};

struct TQ1_0 : Format<54, 32, 15> {
  static constexpr int zero = 1;
  INLINE explicit TQ1_0(const uint8_t* block) : Format(block) {
    fill_with(scales, splat_half(block + 52), [](int) { return 1; }), centre(zero);
  }
  INLINE Bytes quants(int at) const {
    const Words bytes = at < 160 ? read<Words>(block + at % 32)
                                 : from_lanes<Words>([&](int i) { return read<uint32_t>(block + place(at + 4 * i)); });
    return Bytes(digits(Pairs(bytes), Pairs(from_lanes<Words>([&](int i) { return power(at + 4 * i); }))));
  }

  // For the four weights from `at` on: where their bytes are, and in both halves of a word the power of 3 that brings
  // their digit to the front.
  static constexpr int place(int at) { return at < 160 ? at % 32 : at < 240 ? 32 + at % 16 : 48; }
  static constexpr int power(int at) {
    const int digit = at < 160 ? at / 32 : at < 240 ? (at - 160) / 16 : (at - 240) / 4;
    return (0x511b090301 >> 8 * digit & 255) * 0x10001;
  }

  // A product wraps as a byte, and the digit is what a further 3 carries out of it.
  template <class Vector>
  static INLINE Vector digits(Vector bytes, Vector powers) {
    const Vector even = (bytes * powers & 255) * 3, odd = ((bytes >> 8) * powers & 255) * 3;
    return even >> 8 | (odd & 0x300);
  }
};

struct TQ2_0 : Format<66, 32, 15> {
  static constexpr int zero = 1;
  INLINE explicit TQ2_0(const uint8_t* block) : Format(block) {
    fill_with(scales, splat_half(block + 64), [](int) { return 1; }), centre(zero);
  }
  INLINE Bytes quants(int at) const { return field(block + at / 128 * 32 + at % 32, 2, at / 32 % 4 * 2); }
};

struct Q2_K : Format<84, 16, 15> {
  INLINE explicit Q2_K(const uint8_t* block) : Format(block) {
    const FourWords both = read<FourWords>(block), low = both & 0x0f0f0f0f, high = both >> 4 & 0x0f0f0f0f;
    fill(scales, splat_half(block + 80), &low);
    fill(mins, splat_half(block + 82), &high);
  }
  INLINE Bytes quants(int at) const { return field(block + 16 + at / 128 * 32 + at % 32, 2, at / 32 % 4 * 2); }
};

struct Q3_K : Format<110, 16, 15> {
  static constexpr int zero = 4;
  INLINE explicit Q3_K(const uint8_t* block) : Format(block) {
    const uint32_t a = read<uint32_t>(block + 96), b = read<uint32_t>(block + 100);
    const FourWords low = FourWords{a, b, a, b} >> FourWords{0, 0, 4, 4};
    const FourWords high = (read<uint32_t>(block + 104) + FourWords{}) >> FourWords{0, 2, 4, 6};
    const SixteenBytes six = SixteenBytes((low & 0x0f0f0f0f) | (high & 0x03030303) << 4) - 32;
    fill(scales, splat_half(block + 108), &six), centre(zero);
  }
  INLINE Bytes quants(int at) const {
    return field(block + 32 + at / 128 * 32 + at % 32, 2, at / 32 % 4 * 2) | field(block + at % 32, 1, at / 32, 2);
  }
};

// Eight scales and eight mins of 6 bits, as Q4_K and Q5_K begin.
template <int Size, int Top>
struct SixBitScales : Format<Size, 32, Top> {
  INLINE explicit SixBitScales(const uint8_t* block) : Format<Size, 32, Top>(block) {
    // A word holds four groups. From (d and dmin, scales, mins, nibbles) to (scales, scales, mins, mins).
    const FourWords head = read<FourWords>(block);
    const FourWords low = FourWords{head[1], head[3], head[2], head[3]} >> FourWords{0, 0, 0, 4};
    const FourWords high = FourWords{head[1], head[1], head[2], head[2]} >> 2;
    const FourWords six = (low & FourWords{0x3f3f3f3f, 0x0f0f0f0f, 0x3f3f3f3f, 0x0f0f0f0f}) |
                          (high & FourWords{0, 0x30303030, 0, 0x30303030});
    this->fill(this->scales, splat_half(block), &six);
    this->fill(this->mins, splat_half(block + 2), reinterpret_cast<const char*>(&six) + 8);
  }
};

struct Q4_K : SixBitScales<144, 15> {
  INLINE explicit Q4_K(const uint8_t* block) : SixBitScales(block) {}
  INLINE Bytes quants(int at) const { return field(block + 16 + at / 64 * 32 + at % 32, 4, at / 32 % 2 * 4); }
};

struct Q5_K : SixBitScales<176, 31> {
  INLINE explicit Q5_K(const uint8_t* block) : SixBitScales(block) {}
  INLINE Bytes quants(int at) const {
    return field(block + 48 + at / 64 * 32 + at % 32, 4, at / 32 % 2 * 4) | field(block + 16 + at % 32, 1, at / 32, 4);
  }
};

struct Q6_K : Format<210, 16, 63> {
  static constexpr int zero = 32;
  INLINE explicit Q6_K(const uint8_t* block) : Format(block) {
    fill(scales, splat_half(block + 208), block + 192), centre(zero);
  }
  INLINE Bytes quants(int at) const {
    return field(block + at / 128 * 64 + at % 64, 4, at / 64 % 2 * 4) |
           field(block + 128 + at / 128 * 32 + at % 32, 2, at / 32 % 4 * 2, 4);
  }
};
