// Attention among the tokens of an image, with online softmax: scores in int8, and weighted values in int16.
//
// Keys and values lose their means first. Softmax ignores that of the keys (SageAttention), and that of the values is
// added to the result. Each lane holds a query, so a query's result does not depend on the other queries.

constexpr int kKeyBlock = 128;
// Those of one block's products add up in 31 bits. The weights are relative to their block's highest score, and not to
// the highest of all, beside which thousands of small ones would each round to 0.
constexpr float kTopValue = 2047, kTopWeight = 8000;

// kTopWeight * 2 ** x for x <= 0, to a relative 1e-4, as an integer in the low 16 bits.
INLINE Ints weight_of(Floats x) {
  const Words lowest = Words(splat(-20));
  x = Floats(Words(x) < lowest ? Words(x) : lowest);  // As bits, a lower x is larger.
  const Floats shifted = x + kToInteger, fraction = x - (shifted - kToInteger);
  Floats power = splat(5.5169775e-2f * kTopWeight);
  for (float term : {0.24260896f, 0.69326107f, 0.99992822f}) power = fma(power, fraction, splat(term * kTopWeight));
  return Ints(Floats(Words(power) + (Words(shifted) << 23)) + kToInteger);
}

class Int8Attender {
 public:
  explicit Int8Attender(const Int8Attention& a)
      : a_(a),
        size_(round_up(a.size, kUnit)),
        keys_(round_up(a.keys, kKeyBlock)),
        key_rows_(a.heads * keys_),
        key_bytes_(a.heads * keys_ * size_),
        values_(a.heads * keys_ * size_),
        statistics_(a.heads * kStatistics * size_),
        order_(a.queries + a.groups * kTileColumns) {}

  bool run() {
    if (!key_rows_ || !key_bytes_ || !values_ || !statistics_ || !order_) return false;
    const int64_t tiles = sort_queries();
    Tasks heads(a_.heads, 1, a_.threads), tasks(a_.heads * tiles, 1, a_.threads);
    const auto with_space = [&](Tasks& each, auto work) {
      return each.share([&] {
        Space space(size_);
        if (space) each.drain([&](int64_t task) { work(task, space); });
        return bool(space);
      });
    };
    return with_space(heads, [&](int64_t head, Space& space) { round_head(head, space.row); }) &&
           with_space(tasks,
                      [&](int64_t i, Space& space) { attend(i / tiles, order_ + i % tiles * kTileColumns, space); });
  }

 private:
  enum { kKeyMeans, kValueMeans, kValueScales, kValueInverses, kStatistics };

  // One thread's.
  struct Space {
    const Scratch<float> row;
    const Scratch<int8_t> queries;  // [size][kTileColumns], in runs.
    const Scratch<Floats> outputs;  // [size][kTileVectors]
    const Scratch<Floats> scores;   // [kKeyBlock][kTileVectors]
    const Scratch<Ints> weights;    // [kKeyBlock / 2][kTileVectors]
    Floats scales[kTileVectors], peaks[kTileVectors], sums[kTileVectors];

    explicit Space(int64_t size)
        : row(size),
          queries(size * kTileColumns),
          outputs(size * kTileVectors),
          scores(kKeyBlock * kTileVectors),
          weights(kKeyBlock / 2 * kTileVectors) {}
    explicit operator bool() const { return row && queries && outputs && scores && weights; }
  };

  int64_t offset(int64_t token, int64_t head) const { return (token * a_.heads + head) * a_.size; }
  float* statistic(int64_t head, int which) const { return statistics_ + (head * kStatistics + which) * size_; }

  // Puts the queries of each group in tiles of their own, the last of which repeats a query. Returns their number.
  int64_t sort_queries() const {
    int64_t count = 0;
    for (int64_t group = 0; group < a_.groups; ++group) {
      for (int64_t query = 0; query < a_.queries; ++query) {
        if (a_.group_of[query] == group) order_[count++] = query;
      }
      for (; count % kTileColumns; ++count) order_[count] = order_[count - 1];
    }
    return count / kTileColumns;
  }

  void measure_head(int64_t head, float* lowest) const {
    float *key_means = statistic(head, kKeyMeans), *value_means = statistic(head, kValueMeans);
    float *scales = statistic(head, kValueScales), *highest = scales;
    std::fill_n(key_means, kStatistics * size_, 0.0f);
    std::fill_n(lowest, a_.size, INFINITY), std::fill_n(highest, a_.size, -INFINITY);
    for (int64_t key = 0; key < a_.keys; ++key) {
      const float *k = a_.k + offset(key, head), *v = a_.v + offset(key, head);
      prefetch(k, offset(8, 0) * sizeof(float), a_.size * sizeof(float));
      prefetch(v, offset(8, 0) * sizeof(float), a_.size * sizeof(float));
      for (int64_t i = 0; i < a_.size; ++i) key_means[i] += k[i];
      for (int64_t i = 0; i < a_.size; ++i) value_means[i] += v[i];
      for (int64_t i = 0; i < a_.size; ++i)
        lowest[i] = std::min(lowest[i], v[i]), highest[i] = std::max(highest[i], v[i]);
    }
    for (int64_t i = 0; i < a_.size; ++i) {
      key_means[i] /= a_.keys, value_means[i] /= a_.keys;
      scales[i] = std::max(highest[i] - value_means[i], value_means[i] - lowest[i]) / kTopValue;
      statistic(head, kValueInverses)[i] = scales[i] > 1e-38f ? 1 / scales[i] : 0;
    }
  }

  // A key is a tile's row. So is a feature of the values, which are [blocks][tiles][pairs of keys][kTileRows][2].
  void round_head(int64_t head, float* row) const {
    measure_head(head, row);
    const float *key_means = statistic(head, kKeyMeans), *value_means = statistic(head, kValueMeans);
    const float* inverses = statistic(head, kValueInverses);
    std::fill_n(row, size_, 0.0f);
    for (int64_t key = 0, at = head * keys_; key < keys_; ++key, ++at) {
      const int64_t real = offset(std::min(key, a_.keys - 1), head);  // The last fills its block.
      const float *k = a_.k + real, *v = a_.v + real;
      prefetch(k, offset(4, 0) * sizeof(float), a_.size * sizeof(float));
      prefetch(v, offset(4, 0) * sizeof(float), a_.size * sizeof(float));
      for (int64_t i = 0; i < a_.size; ++i) row[i] = k[i] - key_means[i];
      key_rows_[at] = Row(row, size_, key_bytes_ + (at - at % kTileRows) * size_, at % kTileRows);

      for (int64_t i = 0; i < a_.size; ++i) row[i] = (v[i] - value_means[i]) * inverses[i] + kToInteger;
      int16_t* pair = values_ + (at - at % kKeyBlock) * size_ + at % kKeyBlock / 2 * 2 * kTileRows + at % 2;
      for (int64_t first = 0; first < size_; first += kTileRows, pair += kKeyBlock * kTileRows) {
        UNROLL for (int n = 0; n < kTileRows; ++n) pair[2 * n] = read<int16_t>(row + first + n);
      }
    }
  }

  void attend(int64_t head, const int64_t* queries, Space& s) const {
    float scales[kTileColumns];
    std::fill_n(&s.row[0], size_, 0.0f);
    for (int i = 0; i < kTileColumns; ++i) prefetch(a_.q + offset(queries[i], head), 0, a_.size * sizeof(float));
    for (int i = 0; i < kTileColumns; ++i) {
      std::memcpy(s.row, a_.q + offset(queries[i], head), a_.size * sizeof(float));
      scales[i] = Column(s.row, size_, s.queries, i).scale * (kLog2E / std::sqrt(float(a_.size)));
    }
    std::memcpy(s.scales, scales, sizeof scales);
    std::memset(s.outputs, 0, size_ * kTileVectors * sizeof(Floats));
    for (int v = 0; v < kTileVectors; ++v) s.peaks[v] = splat(-__FLT_MAX__), s.sums[v] = Floats{};

    for (int64_t key = 0; key < a_.keys; key += kKeyBlock) {
      float bias[kKeyBlock];
      int count = std::min<int64_t>(a_.keys - key, kKeyBlock);
      for (int i = 0; i < count; ++i) bias[i] = a_.bias[a_.group_of[*queries] * a_.keys + key + i] * kLog2E;
      std::fill(bias + count, bias + kKeyBlock, -INFINITY);
      while (count && bias[count - 1] == -INFINITY) --count;
      if (count) add_block(head * keys_ + key, round_up(count, kTileRows), bias, s);
    }

    // A query that sees nothing gets zeros, as from torch. 0 times the query's scale shows if that is not finite.
    const float *means = statistic(head, kValueMeans), *value_scales = statistic(head, kValueScales);
    for (int i = 0; i < kTileColumns; ++i) {
      const float sum = s.sums[i / kLanes][i % kLanes], share = 1 / sum;
      const float* lane = reinterpret_cast<const float*>(&s.outputs[0]) + i;
      float* out = a_.out + offset(queries[i], head);
      if (sum == 0) std::fill_n(out, a_.size, 0 * scales[i]);
      else
        for (int64_t f = 0; f < a_.size; ++f) out[f] = lane[f * kTileColumns] * share * value_scales[f] + means[f];
    }
  }

  // Adds `count` keys from `first` on.
  void add_block(int64_t first, int count, const float* bias, Space& s) const {
    Floats* const scores = s.scores;
    Floats peak[kTileVectors];
    UNROLL for (int v = 0; v < kTileVectors; ++v) peak[v] = splat(-__FLT_MAX__);
    for (int key = 0; key < count; key += kTileRows) {
      TileSums products;
      const Row* rows = key_rows_ + first + key;
      const int8_t* keys = key_bytes_ + (first + key) * size_;
      multiply_bytes(rows, keys, s.queries, size_, keys, products);
      UNROLL for (int n = 0; n < kTileRows; ++n) {
        UNROLL for (int v = 0; v < kTileVectors; ++v) {
          const Floats score = fma(to_floats(products[n][v]) * s.scales[v], splat(rows[n].scale), splat(bias[key + n]));
          scores[(key + n) * kTileVectors + v] = score, peak[v] = larger(peak[v], score);
        }
      }
    }

    Ints* const weights = s.weights;
    Floats rescale[kTileVectors], factor[kTileVectors];
    UNROLL for (int v = 0; v < kTileVectors; ++v) {
      Words total = {};  // Each term has kToInteger's bits too.
      UNROLL_4 for (int pair = 0; pair < count / 2; ++pair) {
        const Ints even = weight_of(scores[2 * pair * kTileVectors + v] - peak[v]);
        const Ints odd = weight_of(scores[(2 * pair + 1) * kTileVectors + v] - peak[v]);
        weights[pair * kTileVectors + v] = pair_up(even, odd), total += Words(even) + Words(odd);
      }
      const Floats highest = larger(s.peaks[v], peak[v]);
      rescale[v] = power_of_two(s.peaks[v] - highest), factor[v] = power_of_two(peak[v] - highest);
      s.sums[v] = fma(s.sums[v], rescale[v], to_floats(Ints(total & 0x3fffff)) * factor[v]), s.peaks[v] = highest;
    }

    for (int64_t feature = 0; feature < size_; feature += kTileRows) {
      TileSums sums;
      multiply_shorts(values_ + first * size_ + feature * kKeyBlock, weights, count / 2, sums);
      Floats* out = s.outputs + feature * kTileVectors;
      UNROLL for (int n = 0; n < kTileRows; ++n) {
        UNROLL for (int v = 0; v < kTileVectors; ++v, ++out)* out =
            fma(*out, rescale[v], to_floats(sums[n][v]) * factor[v]);
      }
    }
  }

  const Int8Attention& a_;
  const int64_t size_, keys_;  // With their padding.
  const Scratch<Row> key_rows_;
  const Scratch<int8_t> key_bytes_;
  const Scratch<int16_t> values_;
  const Scratch<float> statistics_;
  const Scratch<int64_t> order_;
};

inline bool int8_attention(const Int8Attention& a) { return Int8Attender(a).run(); }
