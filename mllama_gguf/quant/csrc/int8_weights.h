// One matrix in int8, rounded to suit the tokens of one call.
//
// Three exact changes come before rounding, and together bring its error down to about that of bfloat16. The tokens
// lose their mean, whose product joins the bias. Each channel is scaled up on one side and down on the other, until
// it is as large in the tokens as in the weights (SmoothQuant). Then both sides are rotated (QuaRot). The statistics
// come from a sample of this call's own tokens, so the weights are rounded anew each time, and no copy of them is kept.
//
// Some inputs defeat all three, so each block of tokens is checked. The sizes of the rounding's steps predict every
// token's error, and the worst token that passes is also multiplied by a sample of the rows in floats.

constexpr int kBlockTokens = 96;  // A thread takes so many through the layer, while they stay in its cache.
constexpr int kProbeRows = round_up(32, kTileColumns);  // The sample of rows for that check.

// x times the normal distribution's CDF, to an absolute 1e-6. The polynomial is log2 of that distribution's tail.
INLINE Floats gelu(Floats x) {
  const Floats size = Floats(Ints(x) & INT32_MAX), near = size < 8 ? size : splat(8);
  Floats exponent = splat(-4.8761139e-4f);
  for (float term : {7.1942413e-3f, -5.2131262e-2f, -0.45962056f, -1.150982f, -1.0000051f})
    exponent = fma(exponent, near, splat(term));
  return fma(-near, power_of_two(exponent), x < 0 ? Floats{} : x);
}

// x * (1 + tanh(u)) / 2 is x / (1 + exp(-2 * u)).
INLINE Floats tanh_gelu(Floats x) {
  constexpr float kLinear = -1.5957691f * kLog2E;
  const Floats exponent = x * fma(x * x, splat(0.044715f * kLinear), splat(kLinear));
  return exponent > 120 ? Floats{} : x / (1 + power_of_two(exponent));
}

enum class Activation { kNone, kGelu, kTanhGelu };

// Where a matmul's results go. `residual` is null, or else is added to them.
struct Destination {
  float* out;
  const float* residual;
  Activation activation;
};

struct TokenFacts {
  Floats signal;  // The squares of its results, in its own steps.
  float centred;  // 1 if it lost the mean, and 0 if that would have made it larger.
};

// Tokens in int8.
struct TokenBlock {
  int8_t* bytes;  // [tiles][depth][kTileRows], in runs.
  Rounded* rows;
  TokenFacts* facts;
};

class TokenStore {
 public:
  TokenStore(int64_t count, int64_t depth) : depth_(depth), bytes_(count * depth), rows_(count), facts_(count) {
    if (bytes_) want_huge_pages(bytes_, count * depth);
  }
  explicit operator bool() const { return bytes_ && rows_ && facts_; }
  TokenBlock from(int64_t first) const { return {bytes_ + first * depth_, rows_ + first, facts_ + first}; }

 private:
  const int64_t depth_;
  const Scratch<int8_t> bytes_;
  const Scratch<Rounded> rows_;
  const Scratch<TokenFacts> facts_;
};

// One thread's.
struct TokenSpace {
  const Scratch<float> floats;  // [depth], and a vector more.
  const RowRounder rounder;
  const TokenStore store;

  explicit TokenSpace(int64_t depth) : floats(depth + kLanes), rounder(depth), store(kBlockTokens, depth) {}
  explicit operator bool() const { return floats && rounder && store; }
};

// Which of a call's tokens are too far off. A few are left to the caller, and more end the attempt.
class Verdict {
 public:
  const float tolerance;

  explicit Verdict(const Int8Linear& p) : tolerance(p.tolerance), inexact_(p.inexact), tokens_(p.tokens) {}
  ~Verdict() {
    if (has_failed()) std::memset(inexact_, 1, tokens_);
  }

  bool has_failed() const { return count_ > tokens_ / 8; }
  void fail() { count_ += tokens_; }
  void reject(int64_t token) { count_ += !std::exchange(inexact_[token], 1); }

 private:
  uint8_t* const inexact_;
  const int64_t tokens_;
  std::atomic<int64_t> count_{0};
};

class Int8Weights {
 public:
  const int64_t rows, length, depth;

  // It holds a slab of about `most` bytes of the matrix at a time.
  Int8Weights(const Projection& p, const float* bias, float gate, int64_t length, int64_t most = INT64_MAX)
      : rows(all_rows(p)),
        length(length),
        depth(round_up(length, kRotated)),
        columns_(round_up(rows, kTileColumns)),
        slab_(round_up(divide_up(columns_, (columns_ * depth - 1) / most + 1), kTileColumns)),
        p_(p),
        bias_(bias),
        gate_(gate),
        bytes_((slab_ + kProbeRows) * depth),
        probes_(kSample * depth),
        floats_(3 * depth + 4 * (columns_ + kProbeRows)) {}

  bool is_at_first_slab() const { return first_ == 0; }
  bool is_at_last_slab() const { return last_ == columns_; }

  // Suits itself to the `count` tokens of `sample` [count][depth], and rounds the first slab.
  bool start(const float* sample, int count, int64_t threads) {
    if (!bytes_ || !probes_ || !floats_) return false;
    want_huge_pages(bytes_, slab_ * depth);
    const int some = std::min<int64_t>(rows, kSample);
    const auto measure_side = [&](int64_t side) {
      if (side == 0) return measure(sample, count, length, depth, means(), token_factors());
      for (int i = 0; i < some; ++i) merged_row(sampled(i, some, rows), probes_ + i * depth);
      measure(probes_, some, length, depth, nullptr, weight_factors());
    };
    if (!Tasks(2, 1, threads).each(measure_side)) return false;
    balance(token_factors(), weight_factors(), depth, 1.0f / kRotated);
    return next_slab(threads);
  }

  bool next_slab(int64_t threads) {
    first_ = last_, last_ = std::min(first_ + slab_, columns_);
    Tasks panels((last_ - first_ + kProbeRows * is_at_first_slab()) / kTileColumns, 1, threads);
    const auto work = [&] {
      const Scratch<float> row(depth + kLanes);
      const ColumnRounder rounder(depth);
      if (!row || !rounder) return false;
      panels.drain([&](int64_t panel) {
        const int64_t place = panel * kTileColumns, column = place < slab_ ? first_ + place : columns_ + place - slab_;
        for (int i = 0; i < kTileColumns; ++i) round_row(column + i, row, rounder);
        rounder.store(depth, bytes_ + place * depth);
      });
      return true;
    };
    if (!panels.share(work)) return false;
    for (int64_t i = first_; i < std::min(last_, rows); ++i) {
      steps_ += scales()[i] * scales()[i], sizes_ += scales()[i] * scales()[i] * squares()[i];
    }
    return true;
  }

  // Takes `count` tokens through the slab. token(i, spare) gives the i-th, and may put it in `spare`. They are rounded
  // into `block` for the first slab, and must stay there for the others.
  template <class Token>
  void multiply(int64_t count, Token token, TokenBlock block, const TokenSpace& space, const Destination& to) const {
    for (int64_t first = 0; is_at_first_slab() && first < count; first += kTileRows) {
      for (int64_t i = first; i < first + kTileRows; ++i) {  // The last token fills its tile.
        const auto rotated = [&](float centred) {
          block.facts[i] = {Floats{}, centred};
          return rotate(token(std::min(i, count - 1), space.floats), centred, space.floats);
        };
        if (!rotated(1)) rotated(0);
        block.rows[i] = space.rounder.round(space.floats, depth, i - first);
      }
      space.rounder.store(depth, block.bytes + first * depth);
    }
    multiply_rounded(count, block, to);
  }

  // After `multiply`, for a block that starts at the call's token `first`. What is not finite passes, and shows.
  template <class Token>
  void check(int64_t first, int64_t count, Token token, TokenBlock block, float* spare, Verdict& verdict) const {
    const float allowed = verdict.tolerance * verdict.tolerance;
    int64_t worst = -1;
    float worst_error = -1;
    for (int64_t i = 0; i < count; ++i) {
      if (!(block.rows[i].scale > 0)) continue;
      // A rounding's variance is a twelfth of its step's square.
      const float error = (sizes_ + steps_ * block.rows[i].squares) / 12 / sum_lanes(block.facts[i].signal);
      if (error > allowed) verdict.reject(first + i);
      else if (error > worst_error) worst = i, worst_error = error;
    }
    // So few rows give only a rough figure.
    if (worst >= 0 && sampled_error(token(worst, spare), worst, block, spare) > 4 * allowed) verdict.fail();
  }

 private:
  float* means() const { return floats_; }  // These three are [depth].
  float* token_factors() const { return floats_ + depth; }
  float* weight_factors() const { return floats_ + 2 * depth; }
  float* scales() const { return floats_ + 3 * depth; }  // These four are [columns + kProbeRows].
  float* biases() const { return scales() + columns_ + kProbeRows; }
  float* centred_biases() const { return biases() + columns_ + kProbeRows; }
  float* squares() const { return centred_biases() + columns_ + kProbeRows; }

  // The last row fills its panel, and the probes follow.
  int64_t row_of(int64_t column) const {
    return column < columns_ ? std::min(column, rows - 1) : sampled(column - columns_, kProbeRows, rows);
  }

  // A row with its LoRAs, as `depth` floats.
  void merged_row(int64_t row, float* out) const {
    const Projection* p = &p_;
    for (; row >= p->rows; p = p->next) row -= p->rows;
    expand_row(p->matrix, row, length, out);
    std::fill(out + length, out + depth, 0.0f);
    for (const Lora* lora = p->matrix.lora; lora; lora = lora->next) {
      for (int64_t at = 0; at < length; at += kLanes) {
        Floats sum = {};
        for (int64_t i = 0; i < lora->rank; ++i) {
          sum = fma(splat(lora->up[row * lora->rank + i]), read_upto(lora->down + i * length + at, length - at), sum);
        }
        write(out + at, fma(sum, splat(lora->scale), read<Floats>(out + at)));
      }
    }
  }

  void round_row(int64_t column, float* w, const ColumnRounder& rounder) const {
    const int64_t row = row_of(column);
    const float *const mean = means(), *const factors = weight_factors();
    Floats of_means[2] = {};
    merged_row(row, w);
    if (column >= columns_) std::copy_n(w, depth, probes_ + (column - columns_) * depth);
    const auto balanced = [&](int64_t at) LAMBDA {
      const Floats values = read<Floats>(w + at), sum = fma(values, read<Floats>(mean + at), of_means[0]);
      of_means[0] = of_means[1], of_means[1] = sum;
      return values * read<Floats>(factors + at);
    };
    hadamard(balanced, depth, w);
    const Rounded rounded = rounder.round(w, depth, column % kTileColumns);
    scales()[column] = gate_ * rounded.scale, squares()[column] = rounded.squares;
    biases()[column] = gate_ * (bias_ ? bias_[row] : 0);
    centred_biases()[column] = gate_ * sum_lanes(of_means[0] + of_means[1]) + biases()[column];
  }

  // Returns false if it left the token far larger than it was. Meanwhile the next one arrives, if it follows.
  bool rotate(const float* token, float centred, float* out) const {
    const float *const mean = means(), *const factors = token_factors();
    const int64_t all = length;
    Ints before = {}, after = {};
    const auto balanced = [&](int64_t at) LAMBDA {
      prefetch<kSecondLevel>(token + at, all * sizeof(float), 1);
      const Floats given = read_upto(token + at, all - at), factor = read<Floats>(factors + at);
      const Floats values = fma(read<Floats>(mean + at), splat(-centred), given) * factor;
      before = with_size(before, given * factor), after = with_size(after, values);
      return values;
    };
    hadamard(balanced, depth, out);
    return !(largest(after) > 1.5f * largest(before));
  }

  void multiply_rounded(int64_t count, TokenBlock block, const Destination& to) const {
    for (int64_t column = first_; column < last_; column += kTileColumns) {
      const int8_t* panel = bytes_ + (column - first_) * depth;
      for (int64_t token = 0; token < count; token += kTileRows) {
        // The tile's results, and a share of the next panel, arrive meanwhile.
        for (int64_t at = token * rows + column; at < (token + kTileRows) * rows; at += rows) {
          prefetch<kSecondLevel>(to.out, at * sizeof(float), kTileColumns * sizeof(float));
          if (to.residual) prefetch<kSecondLevel>(to.residual, at * sizeof(float), kTileColumns * sizeof(float));
        }
        const int8_t* next = column + kTileColumns < last_ ? panel + kTileColumns * depth : bytes_;
        TileSums sums;
        multiply_bytes(block.rows + token, block.bytes + token * depth, panel, depth,
                       next + token / kTileRows * kFetched * depth % (kTileColumns * depth), sums);
        for (int n = 0; n < std::min<int64_t>(count - token, kTileRows); ++n) {
          finish(sums[n], block.rows[token + n].scale, block.facts[token + n], token + n, column, to);
        }
      }
    }
  }

  // Writes one token's part of a tile.
  INLINE void finish(const Ints (&sums)[kTileVectors], float scale, TokenFacts& facts, int64_t token, int64_t column,
                     const Destination& to) const {
    Floats signal = facts.signal;
    const float* const bias = facts.centred ? centred_biases() : biases();
    UNROLL for (int v = 0; v < kTileVectors; ++v, column += kLanes) {
      const int64_t at = token * rows + column, left = rows - column;
      if (left <= 0) break;
      const Floats product = to_floats(sums[v]) * read_upto(scales() + column, left);
      Floats y = fma(product, splat(scale), read<Floats>(bias + column));
      if (to.activation != Activation::kNone) y = to.activation == Activation::kGelu ? gelu(y) : tanh_gelu(y);
      if (to.residual) y += read_upto(to.residual + at, left);
      write_upto(to.out + at, left, y);
      signal = fma(product, product, signal);
    }
    facts.signal = signal;
  }

  // The square of the relative error of a block's `index`-th token, on the probes.
  float sampled_error(const float* token, int64_t index, TokenBlock block, float* x) const {
    const float step = block.rows[index].scale, centred = block.facts[index].centred;
    for (int64_t at = 0; at < depth; at += kLanes) {
      write(x + at, (read_upto(token + at, length - at) - centred * read<Floats>(means() + at)) / step);
    }
    float error = 0, signal = 0;
    const int64_t tile = index - index % kTileRows;
    for (int first = 0; first < kProbeRows; first += kTileColumns) {
      TileSums sums;
      const int8_t* panel = bytes_ + (slab_ + first) * depth;
      multiply_bytes(block.rows + tile, block.bytes + tile * depth, panel, depth, panel, sums);
      for (int v = 0; v < kTileVectors; ++v) {
        const int probe = first + v * kLanes;
        const Floats exact = dot_products(x, probes_ + probe * depth, depth) * gate_;
        const Floats off = to_floats(sums[index - tile][v]) * read<Floats>(scales() + columns_ + probe) - exact;
        error += sum_lanes(off * off), signal += sum_lanes(exact * exact);
      }
    }
    return error / std::max(signal, sum_lanes(block.facts[index].signal) / std::min(last_, rows) * kProbeRows);
  }

  const int64_t columns_;  // The rows of the matrix are a tile's columns. This fills the last panel of them.
  const int64_t slab_;
  const Projection& p_;
  const float* const bias_;
  const float gate_;
  const Scratch<int8_t> bytes_;  // [panels][depth][kTileColumns], in runs: the slab, and then the probes.
  const Scratch<float> probes_;  // [kProbeRows][depth], as the matrix has them. At first it holds the sample of rows.
  const Scratch<float> floats_;
  int64_t first_ = 0, last_ = 0;  // The slab's columns.
  float steps_ = 0, sizes_ = 0;   // The squares of the steps of the rows so far, and of their values.
};
