// What the formats' unpackers are made of. The Python package `formats` describes the layouts.
//
// Every loop takes kBlock weights at a time: one block of a K format, or eight of a small one. An unpacker is
// built over their bytes, at any alignment. Its constructor fills `scales` and `mins`, and its `quants(at)` gives
// the integers of the kWidth weights from `at` on. A weight is scale * quant - min.

constexpr int kBlock = 256;

// The kernels hold kLanes spans at once, one in each lane. A span is 16 or 32 values that share a scale. With this
// layout a span's products add up as integers in its own lane, and one multiplication applies kLanes scales.
// Where a vector holds two spans in their own order, the even ones come first, which saves a shuffle.
template <int Span>
constexpr int span_in(int lane) {
  return Span < kWidth ? lane % 4 * 2 + lane / 4 : lane;
}

// Gives out[i] the i-th four bytes of each span. vector(at) has the kWidth bytes from `at` on, a multiple of that.
template <int Span, class Vector, class Source>
INLINE void into_lanes(Vector* out, Source vector) {
  UNROLL for (int lane = 0; lane < 4; ++lane) {
    if constexpr (Span > 16 && kLanes > 4) {
      const Vector low = vector(lane * Span), high = vector((lane + 4) * Span);
      out[lane] = side_by_side(low, high, 0), out[4 + lane] = side_by_side(low, high, 1);
    } else {
      UNROLL for (int at = 0; at < Span; at += 16) out[at / 4 + lane] = vector(span_in<Span>(lane) * Span + at);
    }
  }
  UNROLL for (int i = 0; i < Span / 4; i += 4) transpose(out + i);
}

INLINE void transpose_square(Floats (&square)[kLanes]) {
  Bytes turned[kLanes];
  into_lanes<kWidth>(turned, [&](int at) LAMBDA { return Bytes(square[at / kWidth]); });
  UNROLL for (int i = 0; i < kLanes; ++i) square[i] = Floats(turned[i]);
}

// kBlock weights in `Size` bytes. Quants are 0 to `Top`, or else kSigned, and then there are no mins.
// The file's own blocks have `Unit` weights.
template <int Size, int Span, int Top, int Unit = kBlock>
struct Format {
  static constexpr int size = Size, span = Span, top = Top, unit = Unit, spans = kBlock / Span;
  static constexpr int zero = 0;  // A format in which another quant stands for 0 names it, and calls `centre`.
  const uint8_t* block;
  float scales[spans], mins[spans];

  INLINE explicit Format(const uint8_t* block) : block(block) {}

 protected:
  // The file's own block that holds weight `at`.
  INLINE const uint8_t* own(int at) const {
    return block + at / Unit * (Size * Unit / kBlock);
  }

  // out[i] = d * the i-th int8 of `integers`.
  static INLINE void fill(float* out, Floats d, const void* integers) {
    UNROLL for (int i = 0; i < spans; i += kLanes)
        write(out + i, d * widen_bytes(static_cast<const char*>(integers) + i));
  }

  // The same, of integer(i).
  template <class Integer>
  static INLINE void fill_with(float* out, Floats d, Integer integer) {
    UNROLL for (int i = 0; i < spans; i += kLanes) {
      write(out + i, d * to_floats(from_lanes<Ints>([&](int lane) { return integer(i + lane); })));
    }
  }

  // out[i] = sign * the float16 at `offset` in the file's block that holds the i-th span.
  INLINE void gather(float* out, int offset, float sign = 1) const {
    UNROLL for (int i = 0; i < spans; i += kLanes) {
      const int first = i * Span / Unit;
      const Floats each = gather_halves(own(first / kLanes * kLanes * Unit) + offset, Size * Unit / kBlock);
      write(out + i, sign * from_lanes<Floats>([&](int lane) { return each[first % kLanes + lane * Span / Unit]; }));
    }
  }

  INLINE void centre(float zero) {
    UNROLL for (int i = 0; i < spans; i += kLanes) write(mins + i, zero * read<Floats>(scales + i));
  }
};

// The `bits`-wide field at bit `from` of each of kWidth bytes, moved to bit `to`.
INLINE Bytes field(const uint8_t* bytes, int bits, int from, int to = 0) {
  const Pairs pairs = read<Pairs>(bytes);
  return Bytes(from > to ? pairs >> (from - to) : pairs << (to - from)) & uint8_t(((1 << bits) - 1) << to);
}

// Of 32 weights held as the low nibbles of 16 bytes and then their high ones, those from `at % 32` on.
INLINE Bytes nibbles(const uint8_t* bytes, int at) {
  return Bytes(Words(repeat16(bytes)) >> from_lanes<Words>([&](int i) { return (at % 32 + 4 * i) / 16 * 4; })) & 15;
}

// A format F whose spans are such nibbles, from byte `First` of each of the file's blocks. If it is signed, they are
// places in F::table().
template <class F, int Size, int Top, int Unit, int First>
struct Nibbles : Format<Size, 32, Top, Unit> {
  INLINE explicit Nibbles(const uint8_t* block) : Format<Size, 32, Top, Unit>(block) {}
  static constexpr int start(int span) { return First + span * (Unit == kBlock ? 16 : Size / 8); }

  INLINE Bytes quants(int at) const {
    const Bytes codes = nibbles(this->block + start(at / 32), at);
    if constexpr (Top == kSigned) return shuffle(F::table(), codes);
    else return codes;
  }
};

// A byte for each bit from bit `at % 32` on: all ones where it is set.
INLINE Bytes spread(uint32_t bits, int at) {
  return spread_bits(bits >> at % 32);
}

// Block `index` of a row. If the row ends inside it, the rest is zeros, in `spare`.
template <class F>
INLINE const uint8_t* whole_block(const uint8_t* row, int64_t row_bytes, int64_t index, uint8_t (&spare)[F::size]) {
  const int64_t left = row_bytes - index * F::size;
  if (F::unit == kBlock || __builtin_expect(left >= F::size, 1)) return row + index * F::size;
  std::memset(spare, 0, F::size);
  return static_cast<uint8_t*>(std::memcpy(spare, row + index * F::size, left));
}
