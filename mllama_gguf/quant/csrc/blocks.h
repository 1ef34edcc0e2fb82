// What the formats' unpackers are made of. The Python package `formats` describes the layouts.
//
// Every loop takes kBlock weights at a time: one block of a K format, or eight of a small one. An unpacker is
// built over their bytes, at any alignment. Its constructor fills `scales` and `mins`, and its `quants(at)` gives
// the integers of the kWidth weights from `at` on. A weight is scale * quant - min.

constexpr int kBlock = 256;

// kLanes spans of weights or activations, one in each lane. A span is 16 or 32 values that share a scale. With
// this layout a span's products add up as integers in its own lane, and one multiplication applies kLanes scales.
template <int Span>
struct Spans {
  static constexpr int count = kLanes * Span, per_block = kBlock / count;
  Bytes quants[Span / 4];
  Floats scales, offsets;  // Of weights, their mins. Of activations, minus their sums.

  // From values in their own order, of which vector(at) gives kWidth. `at` is a multiple of that.
  template <class Vector>
  INLINE void set_quants(Vector vector) {
    UNROLL for (int part = 0; part < Span / 16; ++part) {
      UNROLL for (int lane = 0; lane < 4; ++lane) {
        const int at = lane * Span + 16 * part, start = at / kWidth * kWidth;
        quants[4 * part + lane] = side_by_side(vector(start), vector(start + (kLanes - 4) * Span), (at - start) / 16);
      }
      transpose(quants + 4 * part);
    }
  }
};

INLINE void transpose_square(Floats (&square)[kLanes]) {
  Spans<kWidth> turned;
  turned.set_quants([&](int at) LAMBDA { return Bytes(square[at / kWidth]); });
  UNROLL for (int i = 0; i < kLanes; ++i) square[i] = Floats(turned.quants[i]);
}

// kBlock weights in `Size` bytes. Quants are 0 to `Top`, or else kSigned, and then there are no mins.
// The file's own blocks have `Unit` weights.
template <int Size, int Span, int Top, int Unit = kBlock>
struct Format {
  static constexpr int size = Size, span = Span, top = Top, unit = Unit, spans = kBlock / Span;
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

  // out[i] = sign * the float16 at `offset` in the file's i-th block.
  INLINE void gather(float* out, int offset, float sign = 1) const {
    uint16_t halves[spans];
    UNROLL for (int i = 0; i < spans; ++i) halves[i] = read<uint16_t>(own(Span * i) + offset);
    UNROLL for (int i = 0; i < spans; i += kLanes) write(out + i, sign * widen_halves(halves + i));
  }

  // Sets the mins of a format in which the quant `zero` stands for 0.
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

// A byte for each bit from bit `at % 32` on: all ones where it is set.
INLINE Bytes spread(uint32_t bits, int at) {
  const Bytes each_bit = Bytes(0x8040201008040201u + Longs{});
  return Bytes((repeat_bytes(bits >> at % 32) & each_bit) == each_bit);
}

// Block `index` of a row. If the row ends inside it, the rest is zeros, in `spare`.
template <class F>
INLINE const uint8_t* whole_block(const uint8_t* row, int64_t row_bytes, int64_t index, uint8_t (&spare)[F::size]) {
  const int64_t left = row_bytes - index * F::size;
  if (F::unit == kBlock || __builtin_expect(left >= F::size, 1)) return row + index * F::size;
  std::memset(spare, 0, F::size);
  return static_cast<uint8_t*>(std::memcpy(spare, row + index * F::size, left));
}

// Calls use(i, spans) for each Spans of the block at `bytes`.
template <class F, class Use>
INLINE void for_each_spans(const uint8_t* bytes, Use use) {
  const F block(bytes);
  UNROLL for (int i = 0; i < Spans<F::span>::per_block; ++i) {
    Spans<F::span> spans;
    spans.set_quants([&](int at) LAMBDA { return block.quants(i * spans.count + at); });
    spans.scales = read<Floats>(block.scales + i * kLanes);
    spans.offsets = F::top == kSigned ? Floats{} : read<Floats>(block.mins + i * kLanes);
    use(i, spans);
  }
}
