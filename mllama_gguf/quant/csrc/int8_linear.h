// A linear layer, or a feed-forward network, for hundreds of tokens or more.

// A large matrix is rounded in slabs that stay in the cache, if the tokens, which must then all be kept, are fewer.
constexpr int64_t kSlabBytes = 6 << 20;

inline void layer_norm(const float* x, int64_t width, const Norm& norm, const float* bias, float* out) {
  Floats sums = {}, squares = {};
  for (int64_t at = 0; at < width; at += kLanes) {
    prefetch<kSecondLevel>(x + at, width * sizeof(float), 1);
    sums += read_upto(x + at, width - at);
  }
  const float mean = sum_lanes(sums) / width;
  for (int64_t i = 0; i < width; ++i) out[i] = x[i] - mean;
  for (int64_t at = 0; at < width; at += kLanes) {
    const Floats values = read_upto(out + at, width - at);
    squares = fma(values, values, squares);
  }
  const float scale = 1 / std::sqrt(sum_lanes(squares) / width + float(norm.epsilon));
  for (int64_t i = 0; i < width; ++i) out[i] = out[i] * scale * norm.weight[i] + bias[i];
}

// Calls work(first, count, space, hidden) for even blocks of `tokens`, with room in `hidden` for `width` of each.
template <class Work>
bool in_blocks(int64_t tokens, int64_t depth, int64_t width, int64_t threads, Work work) {
  const int64_t step = round_up(divide_up(tokens, round_up(divide_up(tokens, kBlockTokens), threads)), kTileRows);
  Tasks tasks(divide_up(tokens, step), 1, threads);
  return tasks.share([&] {
    const TokenSpace space(depth);
    const Scratch<float> hidden(step * width + 1);
    if (!space || !hidden) return false;
    tasks.drain([&](int64_t task) { work(task * step, std::min(tokens - task * step, step), space, hidden); });
    return true;
  });
}

inline bool int8_linear(const Int8Linear& p) {
  const bool twice = p.down.matrix.packed;
  const float gate = p.gate ? *p.gate : 1;
  const auto inputs_from = [&](int64_t first) {
    return [&, first](int64_t i, float* spare) {
      const float* x = p.x + (first + i) * p.length;
      return p.norm.weight ? layer_norm(x, p.length, p.norm, p.norm_bias, spare), spare : x;
    };
  };
  const auto rows_of = [](const float* x, int64_t length) { return [=](int64_t i, float*) { return x + i * length; }; };
  const auto results_from = [&](int64_t first, int64_t rows) {
    return Destination{p.out + first * rows, p.residual ? p.residual + first * rows : nullptr, Activation::kNone};
  };

  const bool by_slabs = !twice && p.tokens < all_rows(p.up) && all_rows(p.up) * p.length > 2 * kSlabBytes;
  const int64_t slab = std::max(kSlabBytes, p.threads * kTileColumns * p.length);
  Int8Weights up(p.up, p.up_bias, twice ? 1 : gate, p.length, by_slabs ? slab : INT64_MAX);
  const int count = std::min<int64_t>(p.tokens, kSample);
  const Scratch<float> sample(count * up.depth);
  const auto take = [&](int64_t i) {
    float* row = sample + i * up.depth;
    copy_padded(inputs_from(0)(sampled(i, count, p.tokens), row), p.length, up.depth, row);
  };
  if (!sample || !Tasks(count, 16, p.threads).each(take)) return false;
  if (!up.start(sample, count, p.threads)) return false;

  Verdict verdict(p);
  const TokenStore all(by_slabs ? round_up(p.tokens, kTileRows) : 1, up.depth);
  const auto through = [&](const Int8Weights& weights, int64_t first, int64_t n, auto tokens, const TokenSpace& space,
                           const Destination& to) {
    if (verdict.has_failed()) return;
    const TokenBlock block = by_slabs ? all.from(first) : space.store.from(0);
    weights.multiply(n, tokens, block, space, to);
    if (weights.is_at_first_slab() || weights.is_at_last_slab())
      weights.check(first, n, tokens, block, space.floats, verdict);
  };
  if (!twice) {
    const auto once = [&](int64_t first, int64_t n, const TokenSpace& space, float*) {
      through(up, first, n, inputs_from(first), space, results_from(first, up.rows));
    };
    while (all && in_blocks(p.tokens, up.depth, 0, p.threads, once)) {
      if (up.is_at_last_slab() || verdict.has_failed()) return true;
      if (!up.next_slab(p.threads)) break;
    }
    return false;
  }

  const Activation activation = p.tanh_gelu ? Activation::kTanhGelu : Activation::kGelu;
  Int8Weights down(p.down, p.down_bias, gate, up.rows);
  const Scratch<float> hidden_sample(count * down.depth);
  const auto sample_hidden = [&](int64_t first, int64_t n, const TokenSpace& space, float* hidden) {
    up.multiply(n, rows_of(sample + first * up.depth, up.depth), space.store.from(0), space,
                {hidden, nullptr, activation});
    for (int64_t i = 0; i < n; ++i) {
      copy_padded(hidden + i * up.rows, up.rows, down.depth, hidden_sample + (first + i) * down.depth);
    }
  };
  const auto both = [&](int64_t first, int64_t n, const TokenSpace& space, float* hidden) {
    through(up, first, n, inputs_from(first), space, {hidden, nullptr, activation});
    through(down, first, n, rows_of(hidden, up.rows), space, results_from(first, down.rows));
  };
  return hidden_sample && in_blocks(count, up.depth, up.rows, p.threads, sample_hidden) &&
         down.start(hidden_sample, count, p.threads) &&
         in_blocks(p.tokens, std::max(up.depth, down.depth), up.rows, p.threads, both);
}
