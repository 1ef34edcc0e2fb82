// From the blocks of a stack to its Weights.

// The same block of each row of a stack.
struct Blocks {
  const uint8_t* const* rows;
  int64_t offset;

  INLINE const uint8_t* operator[](int row) const { return rows[row] + offset; }
};

template <class F>
constexpr int kWeightsPerBlock = Activations<F::span>::per_block;

// An array of one or two T, each built from source(i).
template <class T, int Count>
struct Several {
  const T first, second;

  template <class Source>
  INLINE explicit Several(Source source) : first{source(0)}, second{source(1)} {}
  INLINE const T& operator[](int i) const { return i ? second : first; }
};

template <class T>
struct Several<T, 1> {
  const T only;

  template <class Source>
  INLINE explicit Several(Source source) : only{source(0)} {}
  INLINE const T& operator[](int) const { return only; }
};

// The format's own unpacker, for each row.
template <class F>
struct EachRow : Several<F, kStack> {
  INLINE explicit EachRow(Blocks blocks) : Several<F, kStack>([&](int row) LAMBDA { return blocks[row]; }) {}

  // Gives out[i] the i-th word of the 16 bytes from start(lane) on.
  template <class Start>
  INLINE void read_words(StackBytes (&out)[4], Start start) const {
    UNROLL for (int i = 0; i < 4; ++i) {
      out[i] = read_sixteens([&](int row, int lane) { return (*this)[row].block + start(lane + i); });
    }
    transpose(out);
  }

  INLINE void set_factors(int i, WeightsOf<F>& w) const {
    UNROLL for (int mins = 0; mins <= w.has_mins; ++mins) {
      w.factors[mins] = stack([&](int row) LAMBDA {
        const Floats own = read<Floats>((mins ? (*this)[row].mins : (*this)[row].scales) + i * kLanes);
        return from_lanes<Floats>([&](int lane) { return own[span_in<F::span>(lane)]; });
      });
    }
  }
};

// `get` gives the i-th Weights of the blocks. An instruction set may have a faster way for some format.
template <class F, class = void>
struct Unpacker {
  const EachRow<F> rows;

  INLINE explicit Unpacker(Blocks blocks) : rows(blocks) {}

  INLINE void get(int i, WeightsOf<F>& w) const {
    into_lanes<F::span>(w.quants, [&](int at) LAMBDA {
      const auto quants = [&](int row) LAMBDA { return rows[row].quants(i * kLanes * F::span + at); };
      return stack(quants) ^ uint8_t(F::top == kSigned ? kSignedZero : 0);
    });
    rows.set_factors(i, w);
  }
};

// Nibbles are transposed while they are packed, which halves that work.
template <class F>
struct Unpacker<F, std::void_t<decltype(F::start(0))>> {
  const EachRow<F> rows;

  INLINE explicit Unpacker(Blocks blocks) : rows(blocks) {}

  INLINE void get(int i, WeightsOf<F>& w) const {
    StackBytes packed[4];
    rows.read_words(packed, [&](int lane) { return F::start(i * kLanes + lane); });
    UNROLL for (int j = 0; j < 8; ++j) {
      w.quants[j] = StackBytes(StackPairs(packed[j % 4]) >> j / 4 * 4) & 15;
      if constexpr (F::top == kSigned) w.quants[j] = shuffle(stacked(F::table() ^ kSignedZero), w.quants[j]);
    }
    rows.set_factors(i, w);
  }
};

// Exchanges the bits of `mask` with those `distance` above them.
INLINE StackInts swap_bits(StackInts words, int mask, int distance) {
  const StackInts differences = (words ^ words >> distance) & mask;
  return words ^ differences ^ differences << distance;
}

// Each lane loads its own span. Two swaps put the k-th of every four weights into byte k of its word, so that one
// shift and one mask give those four.
template <int Bits>
struct Unpacker<InOrder<Bits>> {
  using F = InOrder<Bits>;
  const EachRow<F> rows;

  INLINE explicit Unpacker(Blocks blocks) : rows(blocks) {}

  INLINE void get(int i, WeightsOf<F>& w) const {
    UNROLL for (int first = 0; first < 32; first += 32 / Bits) {
      StackInts words = stack([&](int row) LAMBDA {
        return Ints(from_loads<Words>([&](int lane) { return rows[row].word(32 * (i * kLanes + lane) + first); }));
      });
      words = swap_bits(words, Bits == 1 ? 0x0000cccc : 0x0000f0f0, 16 - 2 * Bits);
      words = swap_bits(words, Bits == 1 ? 0x00aa00aa : 0x00cc00cc, 8 - Bits);
      UNROLL for (int j = 0; j < 8 / Bits; ++j) {
        const int before = 4 * j * Bits, shift = before % 8 + before / 8 * Bits;
        const StackBytes fields = StackBytes(words >> shift) & uint8_t((1 << Bits) - 1);
        w.quants[first / 4 + j] = Bits == 1 ? fields + fields : fields;
      }
    }
    rows.set_factors(i, w);
  }
};
