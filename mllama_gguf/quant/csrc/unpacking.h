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
