// A linear layer, or a feed-forward network, for the thousands of tokens of an image.
//
// Three exact changes come before rounding, and together bring its error down to about that of bfloat16. The tokens
// lose their mean, whose product joins the bias. Each channel is scaled up on one side and down on the other, until
// it is as large in the tokens as in the weights (SmoothQuant). Then both sides are rotated (QuaRot). The statistics
// come from a sample of this call's own tokens, so the weights are rounded anew each time, and no copy of them is kept.

constexpr int kSample = 128;      // Tokens, and rows of weights, that the statistics are of.
constexpr int kBlockTokens = 96;  // A thread takes so many through the layer, while they stay in its cache.

// x times the normal distribution's CDF, to an absolute 1e-6. The polynomial is log2 of that distribution's tail.
INLINE Floats gelu(Floats x) {
  const Floats size = Floats(Ints(x) & INT32_MAX), near = size < 8 ? size : splat(8);
  Floats exponent = splat(-4.8761139e-4f);
  for (float term : {7.1942413e-3f, -5.2131262e-2f, -0.45962056f, -1.150982f, -1.0000051f})
    exponent = fma(exponent, near, splat(term));
  return fma(-near, power_of_two(exponent), x < 0 ? Floats{} : x);
}

// The whole vectors of `x`, and then what is left of it, with zeros.
INLINE Floats read_upto(const float* x, int64_t left) {
  return left >= kLanes ? read<Floats>(x) : widen_last<F32>(x, std::max<int64_t>(left, 0));
}

inline void layer_norm(const float* x, int64_t width, const Norm& norm, const float* bias, float* out) {
  Floats sums = {}, squares = {};
  for (int64_t at = 0; at < width; at += kLanes) sums += read_upto(x + at, width - at);
  const float mean = sum_lanes(sums) / width;
  for (int64_t i = 0; i < width; ++i) out[i] = x[i] - mean;
  for (int64_t at = 0; at < width; at += kLanes) {
    const Floats values = read_upto(out + at, width - at);
    squares = fma(values, values, squares);
  }
  const float scale = 1 / std::sqrt(sum_lanes(squares) / width + float(norm.epsilon));
  for (int64_t i = 0; i < width; ++i) out[i] = out[i] * scale * norm.weight[i] + bias[i];
}

// The `index`-th of `count` that are spread evenly over `all`.
inline int64_t sampled(int64_t index, int64_t count, int64_t all) { return (2 * index + 1) * all / (2 * count); }

// Where a matmul's results go. `residual` is null, or else is added to them.
struct Destination {
  float* out;
  const float* residual;
  bool gelu;
};

// Some tokens, rounded: one thread's work space.
struct TokenBlock {
  const Scratch<float> floats;  // [depth]
  const Scratch<int8_t> bytes;  // [tiles][depth][kTileRows], in runs.
  Row rows[kBlockTokens];

  explicit TokenBlock(int64_t depth) : floats(depth), bytes(kBlockTokens * depth) {}
  explicit operator bool() const { return floats && bytes; }
};

// One matrix in int8, and how its inputs are prepared.
class Int8Weights {
 public:
  const int64_t rows, length, depth;

  Int8Weights(const Projection& p, int64_t length)
      : rows(p.rows),
        length(length),
        depth(round_up(length, kRotated)),
        p_(p),
        columns_(round_up(rows, kTileColumns)),
        bytes_(columns_ * depth),
        floats_(3 * depth + 2 * columns_) {}

  // Rounds the weights, times `gate`, to suit the `count` tokens of `sample`.
  bool round(const float* sample, int64_t count, float gate, int64_t threads) const {
    if (!bytes_ || !floats_ || !balance(sample, count)) return false;
    Tasks tasks(columns_ / kTileColumns, 1, threads);
    return tasks.share([&] {
      const Scratch<float> row(depth);
      if (!row) return false;
      tasks.drain([&](int64_t panel) {
        for (int i = 0; i < kTileColumns; ++i) round_row(panel * kTileColumns + i, gate, row);
      });
      return true;
    });
  }

  // Takes `count` tokens through the matrix. token(i, spare) gives the i-th, and may put it in `spare`.
  template <class Token>
  void multiply(int64_t count, Token token, TokenBlock& block, const Destination& to) const {
    float* x = block.floats;
    for (int64_t i = 0; i < round_up(count, kTileRows); ++i) {  // The last token fills its tile.
      const float* given = token(std::min(i, count - 1), x);
      for (int64_t at = 0; at < depth; at += kLanes) {
        const Floats centred = read_upto(given + at, length - at) - read<Floats>(means() + at);
        write(x + at, centred * read<Floats>(token_factors() + at));
      }
      hadamard(x, depth);
      block.rows[i] = Row(x, depth, block.bytes + i / kTileRows * kTileRows * depth, i % kTileRows);
    }
    multiply_rounded(count, block, to);
  }

 private:
  float* means() const { return floats_; }  // These three are [depth], and end with zeros.
  float* token_factors() const { return floats_ + depth; }
  float* weight_factors() const { return floats_ + 2 * depth; }
  float* scales() const { return floats_ + 3 * depth; }  // These two are [columns].
  float* biases() const { return scales() + columns_; }

  // A row with its LoRAs, as `depth` floats.
  void merged_row(int64_t row, float* out) const {
    expand_row(p_.matrix, row, length, out);
    std::fill(out + length, out + depth, 0.0f);
    for (const Lora* lora = p_.matrix.lora; lora; lora = lora->next) {
      for (int64_t at = 0; at < length; at += kLanes) {
        Floats sum = {};
        for (int64_t i = 0; i < lora->rank; ++i) {
          sum = fma(splat(lora->up[row * lora->rank + i]), read_upto(lora->down + i * length + at, length - at), sum);
        }
        write(out + at, fma(sum, splat(lora->scale), read<Floats>(out + at)));
      }
    }
  }

  // Sets the means and the factors. The squares are doubles, so that no finite input overflows.
  bool balance(const float* sample, int64_t count) const {
    const Scratch<double> sums(3 * length);
    const Scratch<float> row(depth);
    if (!sums || !row) return false;
    std::memset(sums, 0, 3 * length * sizeof(double));
    std::memset(floats_, 0, 3 * depth * sizeof(float));
    double *of_tokens = sums + length, *of_weights = sums + 2 * length;
    for (const float* x = sample; x < sample + count * length; x += length) {
      for (int64_t i = 0; i < length; ++i) sums[i] += x[i];
    }
    for (int64_t i = 0; i < length; ++i) means()[i] = sums[i] / count;
    for (const float* x = sample; x < sample + count * length; x += length) {
      for (int64_t i = 0; i < length; ++i) of_tokens[i] += double(x[i] - means()[i]) * (x[i] - means()[i]);
    }
    for (int64_t index = 0, some = std::min<int64_t>(rows, kSample); index < some; ++index) {
      merged_row(sampled(index, some, rows), row);
      for (int64_t i = 0; i < length; ++i) of_weights[i] += double(row[i]) * row[i];
    }

    // A channel's share of the whole, with a floor, since one that is quiet in the sample may not be so elsewhere.
    for (double* squares : {of_tokens, of_weights}) {
      double total = 1e-300;
      for (int64_t i = 0; i < length; ++i) total += squares[i];
      for (int64_t i = 0; i < length; ++i) squares[i] = squares[i] / total * length + 0.03;
    }
    uint32_t random = 1;  // Random signs keep a regular pattern from being rotated into one channel.
    for (int64_t i = 0; i < length; ++i) {
      random = random * 1664525 + 1013904223;
      token_factors()[i] = std::sqrt(std::sqrt(of_weights[i] / of_tokens[i])) * (random >> 31 ? -1 : 1);
      weight_factors()[i] = 1 / (token_factors()[i] * kRotated);
    }
    return true;
  }

  void round_row(int64_t column, float gate, float* w) const {
    const int64_t row = std::min(column, rows - 1);  // The last fills its panel.
    merged_row(row, w);
    Floats of_means = {};
    for (int64_t at = 0; at < depth; at += kLanes) {
      of_means = fma(read<Floats>(w + at), read<Floats>(means() + at), of_means);
      write(w + at, read<Floats>(w + at) * read<Floats>(weight_factors() + at));
    }
    hadamard(w, depth);
    const int place = column % kTileColumns;
    scales()[column] = gate * Column(w, depth, bytes_ + (column - place) * depth, place).scale;
    biases()[column] = gate * (sum_lanes(of_means) + (p_.bias ? p_.bias[row] : 0));
  }

  void multiply_rounded(int64_t count, const TokenBlock& block, const Destination& to) const {
    for (int64_t column = 0; column < rows; column += kTileColumns) {
      const int8_t* panel = bytes_ + column * depth;
      for (int64_t token = 0; token < count; token += kTileRows) {
        // The tile's results, and a share of the next panel, arrive meanwhile.
        for (int64_t at = token * rows + column; at < (token + kTileRows) * rows; at += rows) {
          prefetch<kSecondLevel>(to.out, at * sizeof(float), kTileColumns * sizeof(float));
          if (to.residual) prefetch<kSecondLevel>(to.residual, at * sizeof(float), kTileColumns * sizeof(float));
        }
        const int8_t* next = column + kTileColumns < rows ? panel + kTileColumns * depth : bytes_;
        TileSums sums;
        multiply_bytes(block.rows + token, block.bytes + token * depth, panel, depth,
                       next + token / kTileRows * kFetched * depth % (kTileColumns * depth), sums);
        for (int n = 0; n < std::min<int64_t>(count - token, kTileRows); ++n) {
          finish(sums[n], block.rows[token + n].scale, token + n, column, to);
        }
      }
    }
  }

  INLINE void finish(const Ints (&sums)[kTileVectors], float scale, int64_t token, int64_t column,
                     const Destination& to) const {
    UNROLL for (int v = 0; v < kTileVectors; ++v, column += kLanes) {
      const int64_t at = token * rows + column, left = rows - column;
      if (left <= 0) break;
      Floats y = fma(to_floats(sums[v]) * scale, read<Floats>(scales() + column), read<Floats>(biases() + column));
      if (to.gelu) y = gelu(y);
      if (to.residual) y += read_upto(to.residual + at, left);
      if (left >= kLanes) {
        write(to.out + at, y);
      } else {
        const Floats last = y;
        std::memcpy(to.out + at, &last, left * sizeof(float));
      }
    }
  }

  const Projection& p_;
  const int64_t columns_;        // The rows of the matrix are a tile's columns. This fills the last panel of them.
  const Scratch<int8_t> bytes_;  // [panels][depth][kTileColumns], in runs.
  const Scratch<float> floats_;
};

// Calls work(first, count, block, hidden) for even blocks of `tokens`, with room in `hidden` for `width` of each.
template <class Work>
bool in_blocks(int64_t tokens, int64_t depth, int64_t width, int64_t threads, Work work) {
  const int64_t step = round_up(divide_up(tokens, round_up(divide_up(tokens, kBlockTokens), threads)), kTileRows);
  Tasks tasks(divide_up(tokens, step), 1, threads);
  return tasks.share([&] {
    TokenBlock block(depth);
    const Scratch<float> hidden(step * width + 1);
    if (!block || !hidden) return false;
    tasks.drain([&](int64_t task) { work(task * step, std::min(tokens - task * step, step), block, hidden); });
    return true;
  });
}

inline bool int8_linear(const Int8Linear& p) {
  const bool twice = p.down.matrix.packed;
  const float gate = p.gate ? *p.gate : 1;
  const auto input = [&](int64_t token, float* spare) {
    const float* x = p.x + token * p.length;
    return p.norm.weight ? layer_norm(x, p.length, p.norm, p.norm_bias, spare), spare : x;
  };
  const auto rows_of = [](const float* x, int64_t length) { return [=](int64_t i, float*) { return x + i * length; }; };

  const int64_t count = std::min<int64_t>(p.tokens, kSample);
  const Scratch<float> sample(count * p.length);
  const Int8Weights up(p.up, p.length);
  if (!sample) return false;
  for (int64_t i = 0; i < count; ++i) {
    float* row = sample + i * p.length;
    std::memmove(row, input(sampled(i, count, p.tokens), row), p.length * sizeof(float));
  }
  if (!up.round(sample, count, twice ? 1 : gate, p.threads)) return false;

  const auto inputs_from = [&](int64_t first) {
    return [&, first](int64_t i, float* x) { return input(first + i, x); };
  };
  const auto results_from = [&](int64_t first, int64_t rows) {
    return Destination{p.out + first * rows, p.residual ? p.residual + first * rows : nullptr, false};
  };
  if (!twice) {
    return in_blocks(p.tokens, up.depth, 0, p.threads, [&](int64_t first, int64_t n, TokenBlock& block, float*) {
      up.multiply(n, inputs_from(first), block, results_from(first, up.rows));
    });
  }

  const Int8Weights down(p.down, up.rows);
  const Scratch<float> hidden_sample(count * up.rows);
  const auto sample_hidden = [&](int64_t first, int64_t n, TokenBlock& block, float*) {
    up.multiply(n, rows_of(sample + first * p.length, p.length), block,
                {hidden_sample + first * up.rows, nullptr, true});
  };
  const auto both = [&](int64_t first, int64_t n, TokenBlock& block, float* hidden) {
    up.multiply(n, inputs_from(first), block, {hidden, nullptr, true});
    down.multiply(n, rows_of(hidden, up.rows), block, results_from(first, down.rows));
  };
  return hidden_sample && in_blocks(count, up.depth, 0, p.threads, sample_hidden) &&
         down.round(hidden_sample, count, gate, p.threads) &&
         in_blocks(p.tokens, std::max(up.depth, down.depth), up.rows, p.threads, both);
}
