// Products with a block format, in integers. One token meets the weights as they are unpacked. For more, a thread
// unpacks a few rows into its cache and passes the tokens over them, so a format needs only its unpacker.

// Adds, lane by lane, the products of some weights with the activations of N tokens.
template <int Top, int Span, int N>
INLINE void add_spans(const Spans<Span>& w, const Spans<Span>* x, Floats (&totals)[N]) {
  // So many vectors of products fit in a Partial, whatever their values.
  constexpr int run = std::is_same_v<Partial, Ints> ? Span / 4 : std::min(Span / 4, INT16_MAX / (2 * Top * 127));
  Ints sums[N] = {};
  UNROLL for (int first = 0; first < Span / 4; first += run) {
    Partial partials[N] = {};
    UNROLL for (int i = first; i < first + run; ++i) {
      const Bytes weights = w.quants[i];  // Or Clang loads them again after each `in_order`.
      UNROLL for (int n = 0; n < N; ++n) partials[n] = accumulate<Top>(partials[n], weights, x[n].quants[i]);
    }
    UNROLL for (int n = 0; n < N; ++n) sums[n] = add_partial(sums[n], partials[n]);
  }
  UNROLL for (int n = 0; n < N; ++n) {
    if (Top != kSigned) totals[n] = fma(w.offsets, x[n].offsets, totals[n]);
    totals[n] = fma(to_floats(sums[n]), w.scales * x[n].scales, totals[n]);
  }
}

struct InLanes {
  using Total = Floats;
  static INLINE float sum(Total total) { return sum_lanes(total); }
};

// How one token meets a block. An instruction set may have a better way for some format.
template <class F>
struct OneToken : InLanes {
  static INLINE void rearrange(Spans<F::span>&) {}

  static INLINE void add(const uint8_t* block, const Spans<F::span>* x, Total& total) {
    Floats sum[1] = {};
    for_each_spans<F>(block, [&](int i, const Spans<F::span>& w) LAMBDA { add_spans<F::top>(w, x + i, sum); });
    total += *sum;
  }
};

// Memory sets the pace here, and it delivers more to a thread that reads in two places at once.
template <class F>
bool one_token(const Product& p, int64_t row_bytes) {
  using S = Spans<F::span>;
  const int64_t blocks = divide_up(p.length, kBlock), half = divide_up(p.rows, 2);
  const Scratch<S> rounded(blocks * S::per_block);
  if (!rounded) return false;
  for (int64_t i = 0; i < blocks * S::per_block; ++i) {
    round_activations(p.x, i * S::count, p.length, rounded[i]);
    OneToken<F>::rearrange(rounded[i]);
  }

  return tasks_by_row(half, 2 * row_bytes, p.threads).each([&, blocks](int64_t first) {
    const int64_t second = std::min(first + half, p.rows - 1);
    const uint8_t* const rows[2] = {p.packed + first * row_bytes, p.packed + second * row_bytes};
    typename OneToken<F>::Total totals[2] = {};
    const S* x = rounded;
    for (int64_t index = 0; index < blocks; ++index, x += S::per_block) {
      UNROLL for (int i = 0; i < 2; ++i) {
        read_ahead(rows[i] + index * F::size, F::size);
        uint8_t spare[F::size];
        OneToken<F>::add(whole_block<F>(rows[i], row_bytes, index, spare), x, totals[i]);
        if (kRegisters < 32) asm volatile("" ::: "memory");  // Keeping x for the second row would leave too few.
      }
    }
    p.out[first] = OneToken<F>::sum(totals[0]);
    if (first + half < p.rows) p.out[second] = OneToken<F>::sum(totals[1]);
  });
}

constexpr int kBand = 4;          // Tokens that meet a weight while it is in a register.
constexpr int kChunkBlocks = 16;  // So much of a band's activations stays in the first-level cache.
constexpr int kRowsAtOnce = 32;   // So many rows' chunks stay in the second-level cache.

// Some blocks of a row, while those of the next rows arrive.
template <class F>
void unpack(const uint8_t* row, int64_t row_bytes, int64_t first, int64_t blocks, Spans<F::span>* out) {
  for (int64_t index = first; index < first + blocks; ++index) {
    prefetch<kSecondLevel>(row + index * F::size, 4 * row_bytes, F::size);
    prefetch(row + index * F::size, row_bytes, F::size);
    uint8_t spare[F::size];
    const uint8_t* block = whole_block<F>(row, row_bytes, index, spare);
    for_each_spans<F>(block, [&](int, const Spans<F::span>& w) LAMBDA { *out++ = w; });
  }
}

// Some rows of `count` Spans each, times N tokens whose Spans alternate in x. An instruction set may have a better way,
// for which it may rearrange each N Spans of the tokens.
template <int Top, int Span, int N, class = void>
struct Tile {
  static constexpr int rows = 1;

  static INLINE void rearrange(Spans<Span>*) {}

  static INLINE void add(const Spans<Span>* w, const Spans<Span>* x, int64_t count, Floats (&totals)[rows][N]) {
    for (int64_t i = 0; i < count; ++i) add_spans<Top>(w[i], x + i * N, *totals);
  }
};

// Lanes n, n + 4 and so on of out[row] gain parts of token n's product. The next band's activations are `ahead` bytes
// on, if that is not 0.
template <int Top, int Span, int N>
void add_band(const Spans<Span>* w, int64_t rows, const Spans<Span>* x, int64_t count, int64_t ahead, Floats* out) {
  using T = Tile<Top, Span, N>;
  constexpr int share = kBand * kChunkBlocks * Spans<Span>::per_block * sizeof *x / kRowsAtOnce;
  for (int64_t row = 0; row < rows; row += T::rows) {
    if (ahead) prefetch<kSecondLevel>(x, ahead + row * share, T::rows * share);
    Floats totals[T::rows][N] = {};
    T::add(w + row * count, x, count, totals);
    UNROLL for (int r = 0; r < T::rows; ++r) {
      Bytes parts[kBand] = {};
      UNROLL for (int n = 0; n < N; ++n) parts[n] = Bytes(totals[r][n]);
      transpose(parts);
      out[row + r] += (Floats(parts[0]) + Floats(parts[1])) + (Floats(parts[2]) + Floats(parts[3]));
    }
  }
}

// A token's result does not depend on the others.
template <int Top, int Span>
class SeveralTokens {
 public:
  using S = Spans<Span>;
  using WholeTile = Tile<Top, Span, kBand>;
  using Unpack = void (*)(const uint8_t*, int64_t, int64_t, int64_t, S*);

  SeveralTokens(const Product& p, int64_t row_bytes, Unpack unpack)
      : p_(p),
        row_bytes_(row_bytes),
        unpack_(unpack),
        count_(divide_up(p.length, kBlock) * S::per_block),
        bands_(divide_up(p.tokens, kBand)),
        x_(p.tokens * count_) {}

  bool run() const {
    if (!x_ || !Tasks(bands_, 1, p_.threads).each([&](int64_t band) { round(band); })) return false;
    Tasks tasks(divide_up(p_.rows, kRowsAtOnce), 1, p_.threads);
    return tasks.share([&] {
      const Scratch<S> weights(rows_held() * kChunkBlocks * S::per_block);
      const Scratch<Floats> totals(bands_ * kRowsAtOnce);
      if (weights && totals) tasks.drain([&](int64_t task) { multiply(task * kRowsAtOnce, weights, totals); });
      return weights && totals;
    });
  }

 private:
  int64_t tokens_in(int64_t band) const { return std::min<int64_t>(p_.tokens - band * kBand, kBand); }
  S* activations(int64_t band, int64_t index) const { return x_ + band * kBand * count_ + index * tokens_in(band); }

  // With one band no weight is read twice, and going tile by tile lets the next one arrive meanwhile.
  int64_t rows_held() const { return p_.tokens < kBand ? 1 : bands_ == 1 ? WholeTile::rows : kRowsAtOnce; }

  void round(int64_t band) const {
    for (int64_t i = 0; i < count_; ++i) {
      S* x = activations(band, i);
      for (int n = 0; n < tokens_in(band); ++n) {
        round_activations(p_.x + (band * kBand + n) * p_.length, i * S::count, p_.length, x[n]);
      }
      if (tokens_in(band) == kBand) WholeTile::rearrange(x);
    }
  }

  void multiply(int64_t first, S* weights, Floats* totals) const {
    constexpr decltype(&add_band<Top, Span, 1>) add[kBand] = {add_band<Top, Span, 1>, add_band<Top, Span, 2>,
                                                              add_band<Top, Span, 3>, add_band<Top, Span, 4>};
    const int64_t rows = std::min<int64_t>(p_.rows - first, kRowsAtOnce);
    std::memset(totals, 0, bands_ * kRowsAtOnce * sizeof *totals);
    for (int64_t start = 0; start < count_; start += kChunkBlocks * S::per_block) {
      const int64_t chunk = std::min<int64_t>(count_ - start, kChunkBlocks * S::per_block);
      for (int64_t row = 0; row < rows; row += rows_held()) {
        const int64_t held =
            std::min(round_up(rows - row, WholeTile::rows), rows_held());  // The last row fills its tile.
        for (int64_t i = 0; i < held; ++i) {
          const uint8_t* packed = p_.packed + (first + std::min(row + i, rows - 1)) * row_bytes_;
          unpack_(packed, row_bytes_, start / S::per_block, chunk / S::per_block, weights + i * chunk);
        }
        for (int64_t band = 0; band < bands_; ++band) {
          const S* x = activations(band, start);
          const int64_t ahead = band + 1 < bands_ ? (activations(band + 1, start) - x) * sizeof *x : 0;
          add[tokens_in(band) - 1](weights, held, x, chunk, ahead, totals + band * kRowsAtOnce + row);
        }
      }
    }
    for (int64_t token = 0; token < p_.tokens; ++token) {
      for (int64_t row = 0; row < rows; ++row) {
        const Floats& parts = totals[token / kBand * kRowsAtOnce + row];
        float sum = parts[token % kBand];
        for (int lane = kBand; lane < kLanes; lane += kBand) sum += parts[lane + token % kBand];
        p_.out[token * p_.rows + first + row] = sum;
      }
    }
  }

  const Product& p_;
  const int64_t row_bytes_;
  const Unpack unpack_;
  const int64_t count_, bands_;  // Spans in a row, and bands of tokens.
  const Scratch<S> x_;           // By band, then along the row, then by token.
};
