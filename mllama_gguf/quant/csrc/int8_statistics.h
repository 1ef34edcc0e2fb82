// What a sample says of each channel, for the exact changes that come before rounding.

constexpr int kSample = 128;  // The most rows in one.

// The `index`-th of `count` that are spread evenly over `all`.
inline int64_t sampled(int64_t index, int64_t count, int64_t all) { return (2 * index + 1) * all / (2 * count); }

// Copies `length` floats, with zeros after them up to `depth`.
inline void copy_padded(const float* x, int64_t length, int64_t depth, float* out) {
  for (int64_t at = 0; at < depth; at += kLanes) write(out + at, read_upto(x + at, length - at));
}

// For `sample` [count][depth], whose rows end with zeros from `length` on: each channel's mean, unless `means` is null,
// and its share of the squares about that, as a multiple of an even share. Rows far larger than most do not count.
inline void measure(const float* sample, int count, int64_t length, int64_t depth, float* means, float* shares) {
  int32_t peaks[kSample], sorted[kSample];
  for (int i = 0; i < count; ++i) {
    Ints sizes = {};
    for (int64_t at = 0; at < depth; at += kLanes) sizes = with_size(sizes, read<Floats>(sample + i * depth + at));
    const float peak = largest(sizes);
    peaks[i] = sorted[i] = read<int32_t>(&peak);
  }
  std::nth_element(sorted, sorted + count / 2, sorted + count);
  const float median = read<float>(sorted + count / 2), unit = median > 1e-38f ? 1 / median : 0;
  const float* rows[kSample];
  int kept = 0;
  for (int i = 0; i < count; ++i) {
    if (read<float>(peaks + i) / 8 <= median) rows[kept++] = sample + i * depth;
  }

  Floats totals = {};
  for (int64_t at = 0; at < depth; at += kLanes) {
    Floats mean = {}, squares = {};
    if (means) {
      for (int i = 0; i < kept; ++i) mean += read<Floats>(rows[i] + at);
      write(means + at, mean /= float(std::max(kept, 1)));
    }
    for (int i = 0; i < kept; ++i) {
      const Floats centred = (read<Floats>(rows[i] + at) - mean) * unit;  // Near 1, so that no square overflows.
      squares += centred * centred;
    }
    write(shares + at, squares), totals += squares;
  }
  // With a floor, since a channel that is quiet in the sample may not be so elsewhere.
  const float total = sum_lanes(totals), even = total > 1e-30f && total < INFINITY ? length / total : 0;
  for (int64_t i = 0; i < depth; ++i) shares[i] = (even ? shares[i] * even : 0) + 0.03f;
}

// Turns two sides' shares into factors that make each channel as large on one side as on the other (SmoothQuant).
// Their random signs keep a regular pattern from being rotated into one channel, and their product is `product`.
inline void balance(float* first, float* second, int64_t depth, float product) {
  uint32_t random = 1;
  for (int64_t i = 0; i < depth; ++i) {
    random = random * 1664525 + 1013904223;
    first[i] = std::sqrt(std::sqrt(second[i] / first[i])) * (random >> 31 ? -1 : 1);
    second[i] = product / first[i];
  }
}

// The products of `x` with each of kLanes `rows`, all of `depth` floats.
INLINE Floats dot_products(const float* x, const float* rows, int64_t depth) {
  Floats sums[kLanes] = {};
  for (int64_t at = 0; at < depth; at += kLanes) {
    const Floats values = read<Floats>(x + at);
    UNROLL for (int i = 0; i < kLanes; ++i) sums[i] = fma(values, read<Floats>(rows + i * depth + at), sums[i]);
  }
  transpose_square(sums);
  UNROLL for (int i = 1; i < kLanes; ++i) sums[0] += sums[i];
  return sums[0];
}
