// Matmuls with a block format, in integers. GEMV unpacks each block and multiplies it at once. GEMM unpacks a few rows
// into a thread's cache and multiplies all the tokens by them. So a format needs only its unpacker.
//
// Both give a token the same bits, because both sum in this order: within a chunk of kChunkBlocks, each lane adds its
// spans as add_spans does; each four lanes are added in pairs; those sums gather over the chunks; and then they meet.

constexpr int kChunkBlocks = 16;  // So much of a token tile's activations stays in the first-level cache.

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

// One token times one block. An instruction set may have a faster way for some format, with its own layout of the
// activations and of the total.
template <class F>
struct Gemv {
  static INLINE Floats in_lanes(Floats total) { return total; }
  static INLINE void rearrange(Spans<F::span>&) {}

  static INLINE void add(const uint8_t* block, const Spans<F::span>* x, Floats& total) {
    Floats sum[1] = {total};
    for_each_spans<F>(block, [&](int i, const Spans<F::span>& w) LAMBDA { add_spans<F::top>(w, x + i, sum); });
    total = *sum;
  }
};

// One token times the blocks at one index of two rows. An instruction set may have the rows share their vectors.
template <class F>
struct RowPair {
  Floats totals[2] = {};

  static INLINE void rearrange(Spans<F::span>& x) { Gemv<F>::rearrange(x); }
  INLINE Floats in_lanes(int row) const { return Gemv<F>::in_lanes(totals[row]); }

  INLINE void add(const uint8_t* const (&rows)[2], int64_t row_bytes, int64_t index, const Spans<F::span>* x) {
    UNROLL for (int i = 0; i < 2; ++i) {
      read_ahead(rows[i] + index * F::size, F::size);
      uint8_t spare[F::size];
      Gemv<F>::add(whole_block<F>(rows[i], row_bytes, index, spare), x, totals[i]);
      if (kRegisters < 32) asm volatile("" ::: "memory");  // Keeping x for the second row would leave too few.
    }
  }
};

// Each lane gets the sum of its group of four.
INLINE Floats sum_fours(Floats lanes) {
  const Floats pairs = lanes + from_lanes<Floats>([&](int i) { return lanes[i ^ 1]; });
  return pairs + from_lanes<Floats>([&](int i) { return pairs[i ^ 2]; });
}

// The sum of lanes `first`, `first + 4` and so on.
INLINE float sum_groups(const Floats& parts, int first) {
  float sum = parts[first];
  UNROLL for (int lane = 4; lane < kLanes; lane += 4) sum += parts[lane + first];
  return sum;
}

// Memory sets the pace here, and it delivers more to a thread that reads in two places at once.
template <class F>
bool integer_gemv(const Matmul& p, int64_t row_bytes) {
  using S = Spans<F::span>;
  const int64_t blocks = divide_up(p.length, kBlock), half = divide_up(p.rows, 2);
  const Scratch<S> rounded(blocks * S::per_block);
  if (!rounded) return false;
  for (int64_t i = 0; i < blocks * S::per_block; ++i) {
    round_activations(p.x, i * S::count, p.length, rounded[i]);
    RowPair<F>::rearrange(rounded[i]);
  }

  return tasks_by_row(half, 2 * row_bytes, p.threads).each([&, blocks](int64_t first) {
    const int64_t second = std::min(first + half, p.rows - 1);
    const uint8_t* const rows[2] = {p.packed + first * row_bytes, p.packed + second * row_bytes};
    Floats sums[2] = {};
    const S* x = rounded;
    for (int64_t index = 0; index < blocks;) {
      RowPair<F> pair;
      for (const int64_t end = std::min(index + kChunkBlocks, blocks); index < end; ++index, x += S::per_block) {
        pair.add(rows, row_bytes, index, x);
      }
      UNROLL for (int i = 0; i < 2; ++i) sums[i] += sum_fours(pair.in_lanes(i));
    }
    p.out[first] = sum_groups(sums[0], 0);
    if (first + half < p.rows) p.out[second] = sum_groups(sums[1], 0);
  });
}

constexpr int kTileTokens = 4;   // A token tile: those that are multiplied by a weight while it is in a register.
constexpr int kRowsAtOnce = 32;  // So many rows' chunks stay in the second-level cache.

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

// Lanes n, n + 4 and so on of out[row] gain parts of token n's result. The next token tile's activations are `ahead`
// bytes on, if that is not 0.
template <int Top, int Span, int N>
void add_token_tile(const Spans<Span>* w, int64_t rows, const Spans<Span>* x, int64_t count, int64_t ahead,
                    Floats* out) {
  using T = Tile<Top, Span, N>;
  constexpr int share = kTileTokens * kChunkBlocks * Spans<Span>::per_block * sizeof *x / kRowsAtOnce;
  for (int64_t row = 0; row < rows; row += T::rows) {
    if (ahead) prefetch<kSecondLevel>(x, ahead + row * share, T::rows * share);
    Floats totals[T::rows][N] = {};
    T::add(w + row * count, x, count, totals);
    UNROLL for (int r = 0; r < T::rows; ++r) {
      Bytes parts[kTileTokens] = {};
      UNROLL for (int n = 0; n < N; ++n) parts[n] = Bytes(totals[r][n]);
      transpose(parts);
      out[row + r] += (Floats(parts[0]) + Floats(parts[1])) + (Floats(parts[2]) + Floats(parts[3]));
    }
  }
}

template <int Top, int Span>
class IntegerGemm {
 public:
  using S = Spans<Span>;
  using WholeTile = Tile<Top, Span, kTileTokens>;
  using Unpack = void (*)(const uint8_t*, int64_t, int64_t, int64_t, S*);

  IntegerGemm(const Matmul& p, int64_t row_bytes, Unpack unpack)
      : p_(p),
        row_bytes_(row_bytes),
        unpack_(unpack),
        count_(divide_up(p.length, kBlock) * S::per_block),
        token_tiles_(divide_up(p.tokens, kTileTokens)),
        x_(p.tokens * count_) {}

  bool run() const {
    if (!x_ || !Tasks(token_tiles_, 1, p_.threads).each([&](int64_t tile) { round(tile); })) return false;
    Tasks tasks(divide_up(p_.rows, kRowsAtOnce), 1, p_.threads);
    return tasks.share([&] {
      const Scratch<S> weights(rows_held() * kChunkBlocks * S::per_block);
      const Scratch<Floats> totals(token_tiles_ * kRowsAtOnce);
      if (weights && totals) tasks.drain([&](int64_t task) { multiply(task * kRowsAtOnce, weights, totals); });
      return weights && totals;
    });
  }

 private:
  int64_t tokens_in(int64_t tile) const { return std::min<int64_t>(p_.tokens - tile * kTileTokens, kTileTokens); }
  S* activations(int64_t tile, int64_t index) const {
    return x_ + tile * kTileTokens * count_ + index * tokens_in(tile);
  }

  // With one token tile no weight is read twice, and going tile by tile lets the next one arrive meanwhile.
  int64_t rows_held() const { return p_.tokens < kTileTokens ? 1 : token_tiles_ == 1 ? WholeTile::rows : kRowsAtOnce; }

  void round(int64_t tile) const {
    for (int64_t i = 0; i < count_; ++i) {
      S* x = activations(tile, i);
      for (int n = 0; n < tokens_in(tile); ++n) {
        round_activations(p_.x + (tile * kTileTokens + n) * p_.length, i * S::count, p_.length, x[n]);
      }
      if (tokens_in(tile) == kTileTokens) WholeTile::rearrange(x);
    }
  }

  void multiply(int64_t first, S* weights, Floats* totals) const {
    constexpr decltype(&add_token_tile<Top, Span, 1>) add[kTileTokens] = {
        add_token_tile<Top, Span, 1>, add_token_tile<Top, Span, 2>, add_token_tile<Top, Span, 3>,
        add_token_tile<Top, Span, 4>};
    const int64_t rows = std::min<int64_t>(p_.rows - first, kRowsAtOnce);
    std::memset(totals, 0, token_tiles_ * kRowsAtOnce * sizeof *totals);
    for (int64_t start = 0; start < count_; start += kChunkBlocks * S::per_block) {
      const int64_t chunk = std::min<int64_t>(count_ - start, kChunkBlocks * S::per_block);
      for (int64_t row = 0; row < rows; row += rows_held()) {
        const int64_t held =
            std::min(round_up(rows - row, WholeTile::rows), rows_held());  // The last row fills its tile.
        for (int64_t i = 0; i < held; ++i) {
          const uint8_t* packed = p_.packed + (first + std::min(row + i, rows - 1)) * row_bytes_;
          unpack_(packed, row_bytes_, start / S::per_block, chunk / S::per_block, weights + i * chunk);
        }
        for (int64_t tile = 0; tile < token_tiles_; ++tile) {
          const S* x = activations(tile, start);
          const int64_t ahead = tile + 1 < token_tiles_ ? (activations(tile + 1, start) - x) * sizeof *x : 0;
          add[tokens_in(tile) - 1](weights, held, x, chunk, ahead, totals + tile * kRowsAtOnce + row);
        }
      }
    }
    for (int64_t token = 0; token < p_.tokens; ++token) {
      for (int64_t row = 0; row < rows; ++row) {
        const Floats& parts = totals[token / kTileTokens * kRowsAtOnce + row];
        p_.out[token * p_.rows + first + row] = sum_groups(parts, token % kTileTokens);
      }
    }
  }

  const Matmul& p_;
  const int64_t row_bytes_;
  const Unpack unpack_;
  const int64_t count_, token_tiles_;  // Spans in a row, and token tiles.
  const Scratch<S> x_;                 // By token tile, then along the row, then by token.
};
