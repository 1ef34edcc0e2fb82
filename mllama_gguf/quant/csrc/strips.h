// Matmuls of a few rows of floats by a strip: a matrix of few columns, which stays in the first-level cache. Each lane
// holds a column and adds its products in order, so no result depends on the other rows or columns.

constexpr int kStripVectors = 2, kStripColumns = kStripVectors * kLanes;
constexpr int kStripRows = kRegisters == 16 ? 4 : 8;  // So many rows meet a strip at once.

// Prefetches some rows evenly over some work, so that memory stays busy during the arithmetic. The unit of work is one
// row of a strip, filled or multiplied.
class Lookahead {
 public:
  Lookahead() = default;  // Of no rows.
  Lookahead(const uint8_t* const* rows, int count, int row_bytes, int64_t work)
      : next_(rows), end_(rows + count), row_bytes_(row_bytes), pace_(count), work_(work) {}

  INLINE void advance(int work) {
    for (credit_ += work * pace_; credit_ > 0 && next_ < end_; credit_ -= work_) {
      const uint8_t* row = *next_++;
      NO_UNROLL for (int line = 0; line < row_bytes_; line += 64) prefetch<kSecondLevel>(row, line, 64);
    }
  }

 private:
  const uint8_t *const *next_ = nullptr, *const *end_ = nullptr;
  int64_t row_bytes_ = 0, pace_ = 0, work_ = 0, credit_ = 0;
};

// Column c of the strip gets the `depth` values at columns[c]. It has room for a `depth` of whole vectors.
template <class F>
void fill_columns(const uint8_t* const* columns, int64_t depth, Floats* strip, Lookahead& ahead) {
  for (int v = 0; v < kStripVectors; ++v, columns += kLanes) {
    const auto fill = [&](int64_t at, auto column) LAMBDA {
      Floats square[kLanes];
      UNROLL for (int lane = 0; lane < kLanes; ++lane) square[lane] = column(lane);
      transpose_square(square);
      UNROLL for (int i = 0; i < kLanes; ++i) strip[(at + i) * kStripVectors + v] = square[i];
    };
    int64_t at = 0;
    for (; at + kLanes <= depth; at += kLanes) {
      ahead.advance(kLanes / kStripVectors);
      fill(at, [&](int lane) LAMBDA { return F::widen(columns[lane] + at * F::bytes); });
    }
    if (at < depth) {
      uint8_t last[kLanes][kLanes * F::bytes] = {};
      NO_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
        std::memcpy(last[lane], columns[lane] + at * F::bytes, (depth - at) * F::bytes);
      }
      fill(at, [&](int lane) LAMBDA { return F::widen(last[lane]); });
    }
  }
}

// Row i of the strip gets the values of rows[i] from `first` on, and zeros past their `length`.
template <class F>
void fill_rows(const uint8_t* const* rows, int64_t depth, int64_t first, int64_t length, Floats* strip,
               Lookahead& ahead) {
  for (int64_t i = 0; i < depth; ++i, strip += kStripVectors) {
    if (i % 8 == 0) ahead.advance(8);
    const uint8_t* row = rows[i] + first * F::bytes;
    if (first + kStripColumns <= length) {
      UNROLL for (int v = 0; v < kStripVectors; ++v) strip[v] = F::widen(row + v * kLanes * F::bytes);
    } else {
      std::memset(strip, 0, kStripVectors * sizeof *strip);
      widen_all<F>(row, length - first, reinterpret_cast<float*>(strip));
    }
  }
}

using StripProducts = Floats[kStripRows][kStripVectors];

template <int N>
void multiply_rows(const float* rows, int64_t stride, const Floats* strip, int64_t depth, StripProducts& out,
                   Lookahead& ahead) {
  Floats sums[N][kStripVectors] = {};
  int64_t at = 0;
  for (; at + 8 <= depth; at += 8) {
    ahead.advance(8);
    add_products(sums, rows + at, stride, 1, strip + at * kStripVectors, 8);
  }
  for (; at < depth; ++at) add_products(sums, rows + at, stride, 1, strip + at * kStripVectors, 1);
  UNROLL for (int n = 0; n < N; ++n) { UNROLL for (int v = 0; v < kStripVectors; ++v) out[n][v] = sums[n][v]; }
}

// How many of `count` rows to multiply next.
constexpr int strip_rows(int64_t count) { return count >= kStripRows ? kStripRows : std::min<int64_t>(count, 4); }

// out = rows[count, depth] times the strip, for a `count` that strip_rows gave.
inline void multiply_strip(const float* rows, int count, int64_t stride, const Floats* strip, int64_t depth,
                           StripProducts& out, Lookahead& ahead) {
  static constexpr decltype(&multiply_rows<1>) few[] = {multiply_rows<1>, multiply_rows<2>, multiply_rows<3>,
                                                        multiply_rows<4>};
  (count <= 4 ? few[count - 1] : multiply_rows<kStripRows>)(rows, stride, strip, depth, out, ahead);
}
