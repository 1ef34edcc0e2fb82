// Products with F16 or BF16 weights, in float32. A few tokens meet each row as it is widened. For more, a thread
// widens a panel of rows, one in each lane, and passes the tokens over it.

// One row of a float format times N tokens.
template <class F, int N>
void dot_floats(const uint8_t* row, const float* x, int64_t length, float* out, int64_t out_step) {
  constexpr int step = 64 / F::bytes;
  Floats totals[N][2] = {};
  int64_t at = 0;
  for (; at + step <= length; at += step) {
    prefetch(row + at * F::bytes, kPrefetchBytes, 64);
    UNROLL for (int i = 0; i < step; i += kLanes) {
      const Floats weights = F::widen(row + (at + i) * F::bytes);
      UNROLL for (int n = 0; n < N; ++n) {
        Floats& total = totals[n][i / kLanes % 2];
        total = fma(weights, read<Floats>(x + n * length + at + i), total);
      }
    }
  }
  for (; at < length; at += kLanes) {
    const int64_t count = std::min<int64_t>(length - at, kLanes);
    const Floats weights = widen_last<F>(row + at * F::bytes, count);
    UNROLL for (int n = 0; n < N; ++n) totals[n][0] += weights * widen_last<F32>(x + n * length + at, count);
  }
  UNROLL for (int n = 0; n < N; ++n) out[n * out_step] = sum_lanes(totals[n][0] + totals[n][1]);
}

constexpr int kFewFloatTokens = 4;

template <class F>
bool few_float_tokens(const Product& p, int64_t row_bytes) {
  constexpr decltype(&dot_floats<F, 1>) dots[kFewFloatTokens] = {dot_floats<F, 1>, dot_floats<F, 2>, dot_floats<F, 3>,
                                                                 dot_floats<F, 4>};
  return tasks_by_row(p.rows, row_bytes, p.threads).each([&, dot = dots[p.tokens - 1]](int64_t row) {
    dot(p.packed + row * row_bytes, p.x, p.length, p.out + row, p.rows);
  });
}

constexpr int kPanelVectors = kRegisters / 8, kPanelRows = kPanelVectors * kLanes;
constexpr int kPanelTokens = 6;  // With those vectors, they fill the registers.
constexpr int kDepth = 256;      // A panel so deep stays in the first-level cache.
constexpr int kMostFloatTokens = 64 * kPanelTokens;

using Panel = Floats[kDepth][kPanelVectors];
using Slice = float[kDepth];

// `depth` weights of `rows` rows. The last row fills any lanes after them.
template <class F>
void fill_panel(const uint8_t* packed, int64_t row_bytes, int rows, int depth, Panel& panel) {
  for (int v = 0; v < kPanelVectors; ++v) {
    const auto widen = [&](int lane, int at) LAMBDA {
      const uint8_t* weights = packed + std::min(v * kLanes + lane, rows - 1) * row_bytes + at * F::bytes;
      return Bytes(at + kLanes <= depth ? F::widen(weights) : widen_last<F>(weights, depth - at));
    };
    for (int at = 0; at < depth; at += kLanes) {
      Bytes square[kLanes];
      UNROLL for (int lane = 0; lane < kLanes; ++lane) square[lane] = widen(lane, at);
      Spans<kWidth> turned;
      turned.set_quants([&](int i) LAMBDA { return square[i / kWidth]; });
      UNROLL for (int i = 0; i < kLanes; ++i) panel[at + i][v] = Floats(turned.quants[i]);
    }
  }
}

inline void add_panel(const Panel& panel, const Slice* x, int depth, Floats (*totals)[kPanelVectors]) {
  const float* scalars = reinterpret_cast<const float*>(x);
  Floats sums[kPanelTokens][kPanelVectors] = {};
  int at = 0;
  for (; at + 8 <= depth; at += 8) {
    prefetch(scalars + at * kPanelTokens, kPanelTokens * sizeof(Slice), 8 * kPanelTokens * sizeof(float));
    add_products(sums, scalars + at, kDepth, 1, panel[at], 8);
  }
  if (at < depth) add_products(sums, scalars + at, kDepth, 1, panel[at], depth - at);
  UNROLL for (int n = 0; n < kPanelTokens; ++n) {
    UNROLL for (int v = 0; v < kPanelVectors; ++v) totals[n][v] += sums[n][v];
  }
}

template <class F>
bool by_panels(const Product& p, int64_t row_bytes) {
  const int64_t slices = divide_up(p.length, kDepth), tokens = round_up(p.tokens, kPanelTokens);
  const Scratch<Slice> x(slices * tokens);
  const auto depth = [&](int64_t slice) { return std::min<int64_t>(p.length - slice * kDepth, kDepth); };
  const bool copied = x && Tasks(tokens, 8, p.threads).each([&](int64_t token) {
    for (int64_t slice = 0; slice < slices; ++slice) {
      float* to = x[slice * tokens + token];
      if (token < p.tokens) std::memcpy(to, p.x + token * p.length + slice * kDepth, depth(slice) * sizeof(float));
      else std::memset(to, 0, sizeof(Slice));
    }
  });

  Tasks tasks(divide_up(p.rows, kPanelRows), 1, p.threads);
  return copied && tasks.each([&](int64_t task) {
    const int64_t first = task * kPanelRows, rows = std::min<int64_t>(p.rows - first, kPanelRows);
    const uint8_t* packed = p.packed + first * row_bytes;
    Floats totals[kMostFloatTokens][kPanelVectors];
    Panel panel;
    std::memset(totals, 0, tokens * sizeof *totals);
    for (int64_t slice = 0; slice < slices; ++slice) {
      fill_panel<F>(packed + slice * kDepth * F::bytes, row_bytes, rows, depth(slice), panel);
      // The next rows arrive meanwhile, a share with each step.
      constexpr int bytes = kPanelRows * kDepth * F::bytes;
      const int share = round_up(bytes * kPanelTokens / tokens, 64);
      for (int64_t token = 0, asked = 0; token < tokens; token += kPanelTokens, asked += share) {
        prefetch<kSecondLevel>(packed, kPanelRows * row_bytes + slice * bytes + asked, share);
        add_panel(panel, x + slice * tokens + token, depth(slice), totals + token);
      }
    }
    for (int64_t t = 0; t < p.tokens; ++t) std::memcpy(p.out + t * p.rows + first, totals[t], rows * sizeof(float));
  });
}
