// GEMM with a block format: unpack a panel of rows into a thread's cache, and multiply all the tokens by it.

constexpr int kChunkBlocks = 8;   // So much of a token tile's activations stays in the first-level cache.
constexpr int kPanelStacks = 32;  // So many stacks' chunks stay in the second-level cache.

// Some blocks of a stack, to every kTileStacks-th place from `out` on, while those of the next rows arrive.
template <class F>
void unpack(const Runs& runs, int64_t stack, int64_t first, int64_t last, WeightsOf<F>* out) {
  const uint8_t* rows[kStack];
  UNROLL for (int i = 0; i < kStack; ++i) rows[i] = runs.row(i, stack);
  const int64_t row_bytes = runs.row_bytes;
  for (int64_t offset = first * F::size; offset < last * F::size; offset += F::size) {
    UNROLL for (const uint8_t* row : rows) {
      prefetch<kSecondLevel>(row + offset, 4 * row_bytes, F::size);
      prefetch(row + offset, row_bytes, F::size);
    }
    const Unpacker<F> unpacker{Blocks{rows, offset}};
    WeightsOf<F> w;
    UNROLL for (int i = 0; i < kWeightsPerBlock<F>; ++i, out += kTileStacks) {
      unpacker.get(i, w);
      UNROLL for (int j = 0; j < F::span / 4; ++j) out->quants[j] = w.quants[j];
      UNROLL for (int j = 0; j <= w.has_mins; ++j) out->factors[j] = w.factors[j];
    }
  }
}

// A panel of `count` Weights a stack, times a token tile. `totals` is by stack and then token, and is `fresh` at the
// start of the rows. Meanwhile the next tile's activations arrive, from `next`.
template <class W, int Tokens>
void add_token_tile(const W* w, int64_t stacks, const Activations<W::span>* x, int64_t count, const void* next,
                    bool fresh, StackFloats* totals) {
  constexpr int share = divide_up(kTileTokens * sizeof *x * kTileStacks, kPanelStacks);
  for (int64_t stack = 0, fetched = 0; stack < stacks; stack += kTileStacks, totals += kTileStacks * Tokens) {
    StackFloats tile[kTileStacks * Tokens];
    UNROLL for (int i = 0; i < kTileStacks * Tokens; ++i) tile[i] = fresh ? StackFloats{} : totals[i];
    for (int64_t i = 0; i < count; ++i, w += kTileStacks, fetched += share) {
      prefetch<kSecondLevel>(next, fetched, share);
      add_spans<kTileStacks, Tokens, Tokens>(w, x + i * Tokens, tile);
    }
    UNROLL for (int i = 0; i < kTileStacks * Tokens; ++i) totals[i] = tile[i];
  }
}

template <class W>
class IntegerGemm {
 public:
  using X = Activations<W::span>;
  using Unpack = void (*)(const Runs&, int64_t, int64_t, int64_t, W*);

  IntegerGemm(const Matmul& p, int block_bytes, int zero, Unpack unpack)
      : p_(p),
        runs_(p, block_bytes, kStack),
        zero_(zero),
        unpack_(unpack),
        blocks_(divide_up(p.length, kBlock)),
        token_tiles_(divide_up(p.tokens, kTileTokens)),
        x_(p.tokens * blocks_ * X::per_block) {}

  NO_INLINE bool run() const {
    if (!x_ || !runs_ || !Tasks(token_tiles_, 1, p_.threads).each([&](int64_t tile) { round(tile); })) return false;
    Tasks tasks(divide_up(runs_.height, kPanelStacks), 1, p_.threads);
    return tasks.share([&] {
      const Scratch<W> panel(kPanelStacks * std::min<int64_t>(blocks_, kChunkBlocks) * X::per_block);
      const Scratch<StackFloats> totals(token_tiles_ * kTileTotals);
      if (panel && totals) tasks.drain([&](int64_t task) { multiply(task * kPanelStacks, panel, totals); });
      return panel && totals;
    });
  }

 private:
  static constexpr int kTileTotals = kPanelStacks * kTileTokens;

  int tokens_in(int64_t tile) const { return std::min<int64_t>(p_.tokens - tile * kTileTokens, kTileTokens); }
  X* activations(int64_t tile, int64_t block) const {
    return x_ + (tile * kTileTokens * blocks_ + block * tokens_in(tile)) * X::per_block;
  }

  void round(int64_t tile) const {
    for (int n = 0, tokens = tokens_in(tile); n < tokens; ++n) {
      const float* row = p_.x + (tile * kTileTokens + n) * p_.length;
      X* out = activations(tile, 0) + n;
      for (int64_t at = 0; at < blocks_ * kBlock; at += X::count, out += tokens) {
        prefetch(row + at, 2048, X::count * sizeof(float));
        round_activations<W::has_mins>(row, at, p_.length, zero_, *out);
      }
    }
  }

  template <int Tokens = kTileTokens>
  static auto adder(int tokens) {
    if constexpr (Tokens == 1) return add_token_tile<W, 1>;
    else return tokens == Tokens ? add_token_tile<W, Tokens> : adder<Tokens - 1>(tokens);
  }

  // The panel from stack `top` on, a chunk at a time.
  void multiply(int64_t top, W* panel, StackFloats* totals) const {
    const int64_t stacks = round_up(std::min<int64_t>(runs_.height - top, kPanelStacks), 4);  // For `write_sums`.
    for (int64_t first = 0; first < blocks_; first += kChunkBlocks) {
      const int64_t last = std::min(first + kChunkBlocks, blocks_), count = (last - first) * X::per_block;
      for (int64_t i = 0; i < stacks; ++i) {
        unpack_(runs_, top + i, first, last, panel + (i - i % kTileStacks) * count + i % kTileStacks);
      }
      for (int64_t tile = 0; tile < token_tiles_; ++tile) {
        const X* next = tile + 1 < token_tiles_ ? activations(tile + 1, first) : activations(0, last % blocks_);
        StackFloats* own = totals + (blocks_ > kChunkBlocks ? tile * kTileTotals : 0);  // One chunk keeps none.
        for (int n = 0; last == blocks_ && n < tokens_in(tile); ++n) {
          runs_.results(tile * kTileTokens + n).expect<kPanelStacks>(top);
        }
        adder(tokens_in(tile))(panel, stacks, activations(tile, first), count, next, first == 0, own);
        if (last == blocks_) write_sums(top, stacks, tile, own);
      }
    }
  }

  void write_sums(int64_t top, int64_t stacks, int64_t tile, const StackFloats* totals) const {
    for (int n = 0, tokens = tokens_in(tile); n < tokens; ++n) {
      const Results results = runs_.results(tile * kTileTokens + n);
      for (int64_t stack = 0; stack < stacks; stack += 4) {
        results.write_sums(0, top + stack, [&](int i) { return totals[(stack + i) * tokens + n]; });
      }
    }
  }

  const Matmul& p_;
  const Runs runs_;
  const int zero_;
  const Unpack unpack_;
  const int64_t blocks_, token_tiles_;
  const Scratch<X> x_;  // By token tile, then along the row, then by token.
};

template <class F>
bool integer_gemm(const Matmul& p) {
  return IntegerGemm<WeightsOf<F>>(p, F::size, kZero<F>, unpack<F>).run();
}
