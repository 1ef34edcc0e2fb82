// A LoRA beside a matmul, in float32. No token's result depends on the other tokens, or on the number of threads.

constexpr int kLoraRanks = 4, kLoraTokens = kRegisters == 16 ? 2 : 4;  // A register tile of the down projection.
constexpr int kLoraTile = 64;                                          // So many tokens meet each strip of `up`.

// low[token, rank], already scaled, for N tokens and kLoraRanks rows of `down` from `first` on.
template <int N>
void project_down(const Lora& lora, int64_t first, const float* x, int64_t length, float* low) {
  const float* rows[kLoraRanks];
  for (int r = 0; r < kLoraRanks; ++r) rows[r] = lora.down + std::min(first + r, lora.rank - 1) * length;
  Floats sums[N][kLoraRanks] = {};
  const auto add = [&](auto load) LAMBDA {
    UNROLL for (int r = 0; r < kLoraRanks; ++r) {
      const Floats weights = load(rows[r]);
      UNROLL for (int n = 0; n < N; ++n) sums[n][r] = fma(weights, load(x + n * length), sums[n][r]);
    }
  };
  int64_t at = 0;
  for (; at + kLanes <= length; at += kLanes) {
    UNROLL for (int r = 0; r < kLoraRanks; ++r) prefetch<kSecondLevel>(rows[r] + at, 2048, 64);
    add([&](const float* row) LAMBDA { return read<Floats>(row + at); });
  }
  if (at < length) add([&](const float* row) LAMBDA { return widen_last<F32>(row + at, length - at); });
  UNROLL for (int n = 0; n < N; ++n) {
    UNROLL for (int r = 0; r < kLoraRanks; ++r) {
      if (first + r < lora.rank) low[n * lora.rank + first + r] = sum_lanes(sums[n][r]) * float(lora.scale);
    }
  }
}

inline bool project_down(const Matmul& p, const Lora& lora, float* low) {
  const int64_t parts = divide_up(lora.rank, kLoraRanks), shortest = divide_up(4 << 10, p.length);
  return Tasks(divide_up(p.tokens, kLoraTokens) * parts, shortest, p.threads).each([&](int64_t i) {
    const int64_t first = i % parts * kLoraRanks, start = i / parts * kLoraTokens;
    if (start + kLoraTokens <= p.tokens) {
      return project_down<kLoraTokens>(lora, first, p.x + start * p.length, p.length, low + start * lora.rank);
    }
    for (int64_t t = start; t < p.tokens; ++t) {
      project_down<1>(lora, first, p.x + t * p.length, p.length, low + t * lora.rank);
    }
  });
}

// Some tokens of `out` gain `low` times a strip of the rows of `up`, from `first` on.
inline void project_up(const Matmul& p, const Lora& lora, const float* low, int64_t first, int64_t token,
                       Floats* strip) {
  const int64_t width = std::min<int64_t>(p.rows - first, kStripColumns), end = std::min(token + kLoraTile, p.tokens);
  const uint8_t* columns[kStripColumns];
  for (int64_t i = 0; i < kStripColumns; ++i) {
    columns[i] = reinterpret_cast<const uint8_t*>(lora.up + (first + std::min(i, width - 1)) * lora.rank);
  }
  prefetch<kSecondLevel>(*columns, 4096, kStripColumns * lora.rank * sizeof(float));
  Lookahead nothing;
  fill_columns<F32>(columns, lora.rank, strip, nothing);
  while (token < end) {
    StripProducts sums;
    const int count = strip_rows(end - token);
    multiply_strip(low + token * lora.rank, count, lora.rank, strip, lora.rank, sums, nothing);
    for (int n = 0; n < count; ++n, ++token) {
      float* out = p.out + token * p.rows + first;
      if (width == kStripColumns) {
        UNROLL for (int v = 0; v < kStripVectors; ++v, out += kLanes) write(out, read<Floats>(out) + sums[n][v]);
      } else {
        for (int64_t i = 0; i < width; ++i) out[i] += sums[n][i / kLanes][i % kLanes];
      }
    }
  }
}

// Adds its part to the result of a matmul.
inline bool add_lora(const Matmul& p, const Lora& lora) {
  const Scratch<float> low(p.tokens * lora.rank);
  if (!low || !project_down(p, lora, low)) return false;
  const int64_t strips = divide_up(p.rows, kStripColumns);
  Tasks tasks(divide_up(p.tokens, kLoraTile) * strips, divide_up(8 << 10, kStripColumns * lora.rank), p.threads);
  return tasks.share([&] {
    const Scratch<Floats> strip(round_up(lora.rank, kLanes) * kStripVectors);
    if (!strip) return false;
    tasks.drain([&](int64_t i) {
      const int64_t first = i % strips * kStripColumns, token = i / strips * kLoraTile;
      project_up(p, lora, low, first, token, strip);
    });
    return true;
  });
}
