// GEMM for the float types, in float32. A thread widens a panel of rows, one in each lane, and multiplies all the
// tokens by it. A token's result does not depend on the others.

constexpr int kPanelVectors = kRegisters / 8, kPanelRows = kPanelVectors * kLanes;
constexpr int kPanelTokens = 6;  // With those vectors, they fill the registers.
constexpr int kDepth = 256;      // Deep enough that adding to the totals costs little.
constexpr int kMostFloatTokens = 64 * kPanelTokens;

using Panel = Floats[kDepth][kPanelVectors];
using Slice = float[kDepth];

// `depth` weights of `rows` rows. The last row fills any lanes after them.
template <class F>
void fill_panel(const uint8_t* packed, int64_t row_bytes, int rows, int depth, Panel& panel) {
  for (int v = 0; v < kPanelVectors; ++v) {
    const auto widen = [&](int lane, int at) LAMBDA {
      const uint8_t* weights = packed + std::min(v * kLanes + lane, rows - 1) * row_bytes + at * F::bytes;
      return at + kLanes <= depth ? F::widen(weights) : widen_last<F>(weights, depth - at);
    };
    for (int at = 0; at < depth; at += kLanes) {
      Floats square[kLanes];
      UNROLL for (int lane = 0; lane < kLanes; ++lane) square[lane] = widen(lane, at);
      transpose_square(square);
      UNROLL for (int i = 0; i < kLanes; ++i) panel[at + i][v] = square[i];
    }
  }
}

// The same from a transposed matrix, in which a panel's rows already lie side by side. Zeros fill the last lanes.
inline void copy_panel(const float* columns, int64_t stride, int rows, int depth, Panel& panel) {
  if (rows < kPanelRows) std::memset(panel, 0, depth * sizeof panel[0]);
  for (int at = 0; at < depth; ++at, columns += stride) {
    if (rows < kPanelRows) std::memcpy(panel[at], columns, rows * sizeof(float));
    else std::memcpy(panel[at], columns, sizeof panel[at]);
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

// A thread's work space, which is too large for some threads' stacks.
struct PanelSpace {
  Panel panel;
  Floats totals[kMostFloatTokens][kPanelVectors];
};

template <class F, bool transposed = false>
bool by_panels(const Matmul& p) {
  const int64_t row_bytes = p.length * F::bytes;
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

  const auto multiply = [&](int64_t first, PanelSpace* space) {
    auto& [panel, totals] = *space;
    const int64_t rows = std::min<int64_t>(p.rows - first, kPanelRows);
    const uint8_t* packed = p.packed + first * row_bytes;
    std::memset(totals, 0, tokens * sizeof *totals);
    for (int64_t slice = 0; slice < slices; ++slice) {
      if constexpr (transposed) {
        const float* columns = reinterpret_cast<const float*>(p.packed) + slice * kDepth * p.rows + first;
        copy_panel(columns, p.rows, rows, depth(slice), panel);
      } else {
        fill_panel<F>(packed + slice * kDepth * F::bytes, row_bytes, rows, depth(slice), panel);
      }
      // The next rows arrive meanwhile, a share with each step.
      constexpr int bytes = kPanelRows * kDepth * F::bytes;
      const int share = round_up(bytes * kPanelTokens / tokens, 64);
      for (int64_t token = 0, asked = 0; token < tokens; token += kPanelTokens, asked += share) {
        if (!transposed) prefetch<kSecondLevel>(packed, kPanelRows * row_bytes + slice * bytes + asked, share);
        add_panel(panel, x + slice * tokens + token, depth(slice), totals + token);
      }
    }
    for (int64_t t = 0; t < p.tokens; ++t) std::memcpy(p.out + t * p.rows + first, totals[t], rows * sizeof(float));
  };

  Tasks tasks(divide_up(p.rows, kPanelRows), 1, p.threads);
  return copied && tasks.share([&] {
    const Scratch<PanelSpace> space(1);
    if (space) tasks.drain([&](int64_t task) { multiply(task * kPanelRows, space); });
    return bool(space);
  });
}

inline bool float_gemm(const Matmul& p) {
  const auto gemm = p.transposed      ? by_panels<F32, true>
                    : p.type == kF16  ? by_panels<F16>
                    : p.type == kBF16 ? by_panels<BF16>
                                      : by_panels<F8_E4M3>;
  return in_parts(p, kMostFloatTokens, kPanelTokens, gemm);
}
