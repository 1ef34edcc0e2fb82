// GEMV with a block format, for one token or a few: unpack each block and multiply it at once, while the next arrive.

constexpr int kFewTokens = kRegisters < 32 ? 8 : 16 * kStack;  // For more, GEMM is quicker.
constexpr int kBandRows = 2 * kStack;         // A band is two stacks, whose rows are read at the same time.
constexpr int kReadAhead = 8192 / kBandRows;  // Bytes that are on their way from memory, for each of those rows.

// The portable build is bound by its arithmetic, so further loops would only add to the time to compile it.
constexpr bool kPortable = kWidth == 16 && kRegisters == 16;

// All the activations are read for each band, so they must stay in the second-level cache.
inline bool suits_gemv(const Matmul& p) {
  return p.tokens == 1 || (p.tokens <= kFewTokens && p.tokens * p.length <= kCachedActivations);
}

// With enough registers for both stacks' weights, they share each load of the activations.
template <class F>
constexpr int kStacksAtOnce = kRegisters < 32 || kIsCodebook<F> ? 1 : 2;

// Some tokens times one block of so many stacks. x is by position and then token, and `totals` as in `add_spans`.
template <class F, int Stride>
INLINE void add_block(Blocks blocks, const Activations<F::span>* x, int tokens, StackFloats* totals) {
  constexpr int stacks = kStacksAtOnce<F>, step = kRegisters < 32 ? 2 : 4 / stacks;  // More chains of sums would spill.
  const Several<Unpacker<F>, stacks> unpackers(
      [&](int s) LAMBDA { return Blocks{blocks.rows + s * kStack, blocks.offset}; });
  UNROLL for (int i = 0; i < kWeightsPerBlock<F>; ++i, x += tokens) {
    WeightsOf<F> w[stacks];
    UNROLL for (int s = 0; s < stacks; ++s) unpackers[s].get(i, w[s]);
    int n = 0;
    if constexpr (Stride < kFewTokens) {  // Then it is their number. Unrolled, their totals can stay in registers.
      UNROLL for (; n + step <= Stride; n += step) add_spans<stacks, step, Stride>(w, x + n, totals + n);
    } else if constexpr (!kPortable && !kIsCodebook<F>) {
      for (; n + step <= tokens; n += step) add_spans<stacks, step, Stride>(w, x + n, totals + n);
    }
    NO_UNROLL for (; n < tokens; ++n) add_spans<stacks, 1, Stride>(w, x + n, totals + n);
  }
}

// The same for one token. An instruction set may have a faster way for some format, with its own layout of the
// activations and of the totals.
template <class F>
struct OneToken {
  static INLINE void rearrange(Activations<F::span>&) {}
  static INLINE StackFloats in_lanes(StackFloats total) { return total; }
  static INLINE void add(Blocks blocks, const Activations<F::span>* x, StackFloats* totals) {
    add_block<F, 1>(blocks, x, 1, totals);
  }
};

struct Band {
  const uint8_t* rows[kBandRows];
  int64_t blocks;
};

using BandTotals = StackFloats[2 * kFewTokens];  // By stack, and then by token.

template <class F>
void multiply_tokens(const Band band, const Activations<F::span>* x, int tokens, BandTotals& totals) {
  for (int n = 0; n < tokens; ++n) totals[n] = totals[kFewTokens + n] = StackFloats{};
  for (int64_t offset = 0; offset < band.blocks * F::size; offset += F::size, x += kWeightsPerBlock<F> * tokens) {
    for (int64_t i = 0; i < 2; i += kStacksAtOnce<F>) {
      if (kStacksAtOnce<F> == 1) asm("" : "+r"(i));  // Or GCC unrolls this, whatever it is told.
      const uint8_t* blocks[kStacksAtOnce<F> * kStack];
      UNROLL for (int row = 0; row < kStacksAtOnce<F> * kStack; ++row) {
        blocks[row] = band.rows[i * kStack + row] + offset;
        asm("" : "+r"(blocks[row]));  // Or it keeps each load's offset on the stack.
        prefetch<kSecondLevel>(blocks[row], kReadAhead, F::size);
      }
      add_block<F, kFewTokens>({blocks, 0}, x, tokens, totals + i * kFewTokens);
    }
  }
}

// A known number of tokens keep their totals in registers.
template <class F, int Tokens>
void multiply_exactly(const Band band, const Activations<F::span>* x, int, BandTotals& totals) {
  StackFloats sums[2 * Tokens] = {};
  for (int64_t offset = 0; offset < band.blocks * F::size; offset += F::size, x += kWeightsPerBlock<F> * Tokens) {
    UNROLL for (int i = 0; i < 2; i += kStacksAtOnce<F>) {
      const Blocks blocks = {band.rows + i * kStack, offset};
      UNROLL for (int row = 0; row < kStacksAtOnce<F> * kStack; ++row) read_ahead(blocks[row], F::size, kReadAhead);
      if constexpr (Tokens == 1) OneToken<F>::add(blocks, x, sums + i);
      else add_block<F, Tokens>(blocks, x, Tokens, sums + i * Tokens);
      if (kRegisters < 32) asm volatile("" ::: "memory");  // Keeping x for the second stack would leave too few.
    }
  }
  UNROLL for (int i = 0; i < 2 * Tokens; ++i) {
    totals[i / Tokens * kFewTokens + i % Tokens] = Tokens == 1 ? OneToken<F>::in_lanes(sums[i]) : sums[i];
  }
}

// What a format brings to GEMV.
template <int Span>
struct GemvFormat {
  int block_bytes;
  void (*round)(const float* row, int64_t at, int64_t length, Activations<Span>& out);
  void (*multiply)(Band, const Activations<Span>*, int tokens, BandTotals&);
};

template <int Span>
NO_INLINE bool integer_gemv(const Matmul& p, const GemvFormat<Span>& format) {
  using X = Activations<Span>;
  const int tokens = p.tokens;
  const int64_t blocks = divide_up(p.length, kBlock), count = blocks * X::per_block;
  const Runs runs(p, format.block_bytes, kBandRows);
  const Scratch<X> x(count * tokens);
  const auto round = [&](int64_t i) {
    for (int n = 0; n < tokens; ++n) format.round(p.x + n * p.length, i * X::count, p.length, x[i * tokens + n]);
  };
  if (!runs || !x || !Tasks(count, divide_up(16 << 10, tokens * X::count), p.threads).each(round)) return false;

  // A task is four bands, as `write_sums` wants.
  return tasks_by_row(divide_up(runs.height, 4), 4 * kBandRows * runs.row_bytes, p.threads).each([&](int64_t task) {
    BandTotals totals[4];
    for (int i = 0; i < 4; ++i) {
      Band band = {{}, blocks};
      for (int run = 0; run < kBandRows; ++run) band.rows[run] = runs.row(run, 4 * task + i);
      format.multiply(band, x, tokens, totals[i]);
    }
    for (int n = 0; n < tokens; ++n) {
      for (int stack = 0; stack < 2; ++stack) {
        runs.results(n).write_sums(stack * kStack, 4 * task, [&](int i) { return totals[i][stack * kFewTokens + n]; });
      }
    }
  });
}

template <class F, bool One>
void round_for_gemv(const float* row, int64_t at, int64_t length, Activations<F::span>& out) {
  round_activations<WeightsOf<F>::has_mins>(row, at, length, kZero<F>, out);
  if (One) OneToken<F>::rearrange(out);
}

// The formats of Q4_K_M and Q8_0 files are worth a loop for each size of a small batch or a short draft.
template <class F>
constexpr bool kIsCommon = std::is_same_v<F, Q4_K> || std::is_same_v<F, Q6_K> || std::is_same_v<F, Q8_0>;

template <class F, int Tokens = (kPortable      ? 0
                                 : kIsCommon<F> ? 4
                                                : 1)>
bool integer_gemv(const Matmul& p) {
  if constexpr (Tokens == 0) {
    return integer_gemv<F::span>(p, {F::size, round_for_gemv<F, false>, multiply_tokens<F>});
  } else {
    if (p.tokens != Tokens) return integer_gemv<F, Tokens - 1>(p);
    return integer_gemv<F::span>(p, {F::size, round_for_gemv<F, Tokens == 1>, multiply_exactly<F, Tokens>});
  }
}
