// GEMV for the float types, in float32: widen each row and multiply a few tokens by it at once. A token's
// result does not depend on the others.

// One row of a float format times N tokens.
template <class F, int N>
void dot_floats(const uint8_t* row, const float* x, int64_t length, float* out, int64_t out_step) {
  constexpr int step = 64 / F::bytes;
  Floats totals[N][2] = {};
  int64_t at = 0;
  for (; at + step <= length; at += step) {
    read_ahead(row + at * F::bytes, 64);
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

constexpr int kGemvTokens = 4;

template <class F>
bool float_gemv(const Matmul& p) {
  const int64_t row_bytes = p.length * F::bytes;
  static constexpr decltype(&dot_floats<F, 1>) dots[kGemvTokens] = {dot_floats<F, 1>, dot_floats<F, 2>,
                                                                    dot_floats<F, 3>, dot_floats<F, 4>};
  return tasks_by_row(p.rows, row_bytes, p.threads).each([&](int64_t row) {
    for (int64_t token = 0; token < p.tokens; token += kGemvTokens) {
      const auto dot = dots[std::min<int64_t>(p.tokens - token, kGemvTokens) - 1];
      dot(p.packed + row * row_bytes, p.x + token * p.length, p.length, p.out + token * p.rows + row, p.rows);
    }
  });
}
