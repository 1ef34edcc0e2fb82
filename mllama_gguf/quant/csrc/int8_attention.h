// Attention among many tokens, with online softmax: scores in int8, and weighted values in 8 or 16 bits.
//
// Queries, keys and values lose their means first. Softmax ignores that of the keys, that of the queries meets the keys
// as floats (SageAttention), and that of each block of values meets the sum of its weights before those are rounded.
// Queries and keys are then balanced and rotated, as for a linear layer. Each lane holds a query.
//
// Some inputs defeat that, such as a key far larger than the rest. So the queries of each head that rounding puts most
// at risk are also computed in floats.

constexpr int kKeyBlock = 128;
constexpr int kHeadSample = 32;  // Queries, keys and values that a head's statistics are of.

// The weights are relative to their block's highest score, and not to the highest of all, beside which thousands of
// small ones would each round to 0. Bytes serve where a weight can have all 8 bits. A block's products fit in 31.
constexpr bool kValueBytes = kVectorZero && !kPairsSaturate;
constexpr int kWordKeys = kValueBytes ? 4 : 2;
constexpr float kTopValue = kValueBytes ? 127 : 2047, kTopWeight = kValueBytes ? 255 : 8000;

// kTopWeight * 2 ** x for x <= 0, to well within a step.
INLINE Floats weight_of(Floats x) {
  const Words lowest = Words(splat(-40));
  x = Floats(Words(x) < lowest ? Words(x) : lowest);  // As bits, a lower x is larger.
  const Floats shifted = x + kToInteger, fraction = x - (shifted - kToInteger);
  Floats power = splat((kValueBytes ? 0.23842894f : 5.5169775e-2f) * kTopWeight);
  if (kValueBytes) {
    for (float term : {0.70344801f, 1.00044314f}) power = fma(power, fraction, splat(term * kTopWeight));
  } else {
    for (float term : {0.24260896f, 0.69326107f, 0.99992822f}) power = fma(power, fraction, splat(term * kTopWeight));
  }
  return Floats(Words(power) + (Words(shifted) << 23));
}

// One head's keys and values, rounded.
class Int8Head {
 public:
  const int64_t size, keys;  // With their padding.
  const Scratch<Rounded> key_rows;
  const Scratch<int8_t> key_bytes;    // [tiles][size][kTileRows], in runs.
  const Scratch<float> key_biases;    // Their scores with the queries' mean.
  const Scratch<int32_t> values;      // [blocks][tiles of features][words][kTileRows]
  const Scratch<float> value_scales;  // [blocks][2][size]: the scales, and the means.
  const Scratch<float> steps;         // [blocks][2]: the largest scale of a key, and that of a feature of the values.

  explicit Int8Head(const Int8Attention& a)
      : size(round_up(a.size, kUnit)),
        keys(round_up(a.keys, kKeyBlock)),
        key_rows(keys),
        key_bytes(keys * size),
        key_biases(keys),
        values(keys / kWordKeys * size),
        value_scales(keys / kKeyBlock * 2 * size),
        steps(keys / kKeyBlock * 2),
        a_(a),
        floats_((kStatistics + kKeyBlock + 1) * size + kLanes),
        rounder_(size) {}

  explicit operator bool() const {
    return key_rows && key_bytes && key_biases && values && value_scales && steps && floats_ && rounder_;
  }

  const float* value_means() const { return row(kValueMeans); }
  float score_scale() const { return a_.scale * kLog2E; }

  void round(int64_t head) {
    head_ = head;
    const int64_t sharing = a_.heads / a_.key_heads;
    const auto measure_of = [&](const Heads& x, int64_t tokens, int64_t heads, int means, int shares) {
      const int count = std::min<int64_t>(tokens * heads, kHeadSample);
      for (int i = 0; i < count; ++i) {
        copy_padded(at(x, sampled(i, count, tokens), head * heads + i % heads), a_.size, size, row(kBlock + i));
      }
      measure(row(kBlock), count, a_.size, size, row(means), row(shares));
    };
    measure_of(a_.v, a_.keys, 1, kValueMeans, kKeyFactors);  // Their shares are not needed.
    measure_of(a_.k, a_.keys, 1, kKeyMeans, kKeyFactors);
    measure_of(a_.q, a_.queries, sharing, kQueryMeans, kQueryFactors);
    balance(row(kQueryFactors), row(kKeyFactors), size, 1.0f / kLanes);
    for (int64_t first = 0; first < keys; first += kKeyBlock) round_keys(first), round_values(first);
  }

  Rounded round_query(const float* query, const ColumnRounder& rounder, int place) const {
    const float* const means = row(kQueryMeans);
    const auto centred = [&](int64_t i) LAMBDA { return read_upto(query + i, a_.size - i) - read<Floats>(means + i); };
    return rounder.round(rotated(centred, kQueryFactors), size, place);
  }

  // The results of `Count` queries, in floats. `out` is [Count][size].
  template <int Count>
  void attend_exactly(const float* const (&queries)[Count], const float* const (&biases)[Count], float* out) const {
    float peaks[Count], sums[Count] = {}, weights[Count][kKeyBlock];
    std::fill_n(peaks, Count, -__FLT_MAX__), std::fill_n(out, Count * size, 0.0f);
    for (int64_t first = 0; first < a_.keys; first += kKeyBlock) {
      gather(a_.k, first, kKeyMeans);
      for (int n = 0; n < Count; ++n) {
        copy_padded(queries[n], a_.size, size, row(kSpare));
        Floats highest = splat(peaks[n]), total = {};
        for (int key = 0; key < kKeyBlock; key += kLanes) {
          const Floats scores = dot_products(row(kSpare), row(kBlock + key), size) * score_scale();
          write(weights[n] + key, scores + bias_at(biases[n], first + key));
          highest = larger(highest, read<Floats>(weights[n] + key));
        }
        float peak = peaks[n];
        for (int lane = 0; lane < kLanes; ++lane) peak = std::max(peak, highest[lane]);
        for (int key = 0; key < kKeyBlock; key += kLanes) {
          const Floats own = power_of_two(read<Floats>(weights[n] + key) - peak);
          write(weights[n] + key, own), total += own;
        }
        const float rescale = power_of_two(splat(std::exchange(peaks[n], peak) - peak))[0];
        sums[n] = sums[n] * rescale + sum_lanes(total);
        for (int64_t i = 0; i < size; ++i) out[n * size + i] *= rescale;
      }
      gather(a_.v, first, kValueMeans);
      for (int64_t i = 0; i < size; i += kLanes) {
        Floats totals[Count] = {};
        const float* value = row(kBlock) + i;
        for (int key = 0; key < kKeyBlock; ++key, value += size) {
          UNROLL for (int n = 0; n < Count; ++n) totals[n] = fma(splat(weights[n][key]), read<Floats>(value), totals[n]);
        }
        UNROLL for (int n = 0; n < Count; ++n) write(out + n * size + i, read<Floats>(out + n * size + i) + totals[n]);
      }
    }
    for (int n = 0; n < Count; ++n) {
      for (int64_t i = 0; i < size; ++i) out[n * size + i] = sums[n] ? out[n * size + i] / sums[n] + value_means()[i] : 0;
    }
  }

  // In powers of 2. The padding is hidden.
  INLINE Floats bias_at(const float* bias, int64_t key) const {
    const Ints lanes = lane_numbers(std::make_index_sequence<kLanes>());
    const int32_t left = std::clamp<int64_t>(a_.keys - key, 0, kLanes);
    return lanes < left ? read_upto(bias + std::min(key, a_.keys), left) * kLog2E : splat(-INFINITY);
  }

  static const float* at(const Heads& x, int64_t token, int64_t head) {
    return reinterpret_cast<const float*>(x.at(0, token, head));
  }

 private:
  enum { kQueryMeans, kKeyMeans, kValueMeans, kQueryFactors, kKeyFactors, kStatistics, kSpare = kStatistics, kBlock };

  float* row(int index) const { return floats_ + index * size; }

  // A block of keys or values, less their mean. The last fills its block.
  void gather(const Heads& x, int64_t first, int means) const {
    const float* const mean = row(means);
    const int64_t real = a_.size, padded = size, ahead = 8 * x.slot_stride;
    float* out = row(kBlock);
    for (int64_t key = first; key < first + kKeyBlock; ++key, out += padded) {
      const float* const given = at(x, std::min(key, a_.keys - 1), head_);
      for (int64_t i = 0; i < padded; i += kLanes) {
        prefetch(given + i, ahead, 1);
        write(out + i, read_upto(given + i, real - i) - read<Floats>(mean + i));
      }
    }
  }

  // A head's size need not be a power of 2, so each vector is rotated alone.
  template <class Value>
  INLINE const float* rotated(Value value, int factors) const {
    float* const out = row(kSpare);
    const float* const factor = row(factors);
    for (int64_t i = 0, all = size; i < all; i += kLanes) {
      write(out + i, hadamard_in_lanes(value(i) * read<Floats>(factor + i)));
    }
    return out;
  }

  void round_keys(int64_t first) const {
    gather(a_.k, first, kKeyMeans);
    Ints step = {};
    for (int key = 0; key < kKeyBlock; ++key) {
      const float* const centred = row(kBlock + key);
      const float* balanced = rotated([&](int64_t i) LAMBDA { return read<Floats>(centred + i); }, kKeyFactors);
      key_rows[first + key] = rounder_.round(balanced, size, key % kTileRows);
      step = with_size(step, splat(key_rows[first + key].scale));
      if ((key + 1) % kTileRows == 0) rounder_.store(size, key_bytes + (first + key + 1 - kTileRows) * size);
    }
    for (int key = 0; key < kKeyBlock; key += kLanes) {
      write(key_biases + first + key, dot_products(row(kQueryMeans), row(kBlock + key), size) * score_scale());
    }
    steps[first / kKeyBlock * 2] = Floats(step)[0];
  }

  // A feature is a tile's row, with a scale and a mean for each block.
  void round_values(int64_t first) const {
    gather(a_.v, first, kValueMeans);
    const int64_t stride = size;
    Ints all = {};
    for (int64_t feature = 0; feature < stride; feature += kLanes) {
      const float* value = row(kBlock) + feature;
      Floats sums[4] = {};
      for (int key = 0; key < kKeyBlock; key += 4) {
        UNROLL for (int i = 0; i < 4; ++i) sums[i] += read<Floats>(value + (key + i) * stride);
      }
      const Floats means = (sums[0] + sums[1] + sums[2] + sums[3]) / kKeyBlock;
      const auto centred = [&](int key) LAMBDA { return read<Floats>(value + key * stride) - means; };
      Ints peaks = {};
      for (int key = 0; key < kKeyBlock; ++key) peaks = with_size(peaks, centred(key));
      const Floats scales = Floats(peaks) / kTopValue, inverses = scales > 1e-38f ? 1 / scales : Floats{};
      float* const own = value_scales + first / kKeyBlock * 2 * stride + feature;
      write(own, scales), write(own + stride, means), all = with_size(all, scales);

      const auto integers = [&](int key) LAMBDA { return Ints(fma(centred(key), inverses, splat(kToInteger))); };
      constexpr int words = kKeyBlock / kWordKeys, together = std::min(kLanes, kTileRows);
      int32_t* const block = values + first / kWordKeys * stride;
      for (int word = 0, key = 0; word < words; ++word, key += kWordKeys) {
        int32_t lanes[kLanes];
        if (kValueBytes) write(lanes, bytes_of(integers(key), integers(key + 1), integers(key + 2), integers(key + 3)));
        else write(lanes, (Words(integers(key)) & 0xffff) | Words(integers(key + 1)) << 16);
        UNROLL for (int lane = 0; lane < kLanes; lane += together) {
          const int64_t place = (feature + lane) % kTileRows, tile = feature + lane - place;
          std::memcpy(block + tile * words + word * kTileRows + place, lanes + lane, together * sizeof *lanes);
        }
      }
    }
    steps[first / kKeyBlock * 2 + 1] = largest(all);
  }

  const Int8Attention& a_;
  const Scratch<float> floats_;
  const RowRounder rounder_;
  int64_t head_ = 0;
};

// What the check found among some of one head's queries.
struct Finding {
  static constexpr int kQueries = 3;  // The one most at risk from the keys' rounding, from the values', and any other.
  float errors[kQueries], norms[kQueries];
  float all_norms;
};

// One thread's: takes tiles of queries through a head.
class Int8Attender {
 public:
  explicit Int8Attender(const Int8Attention& a)
      : a_(a),
        head_(a),
        size_(head_.size),
        rounder_(size_),
        queries_(size_ * kTileColumns),
        outputs_(size_ * kTileVectors),
        scores_(kKeyBlock * kTileVectors),
        weights_(kKeyBlock / kWordKeys * kTileVectors),
        exact_(Finding::kQueries * size_) {}

  explicit operator bool() const { return head_ && rounder_ && queries_ && outputs_ && scores_ && weights_ && exact_; }

  // `order` has `count` queries, in whole tiles.
  Finding attend(int64_t head, const int64_t* order, int64_t count) {
    const int64_t key_head = head / (a_.heads / a_.key_heads);
    if (std::exchange(rounded_, key_head) != key_head) head_.round(key_head);
    Finding found = {};
    const int64_t any = order[sampled(head, a_.heads, count)];
    int64_t checked[Finding::kQueries] = {any, any, any};
    float highest[Finding::kQueries] = {-1, -1, -1};
    for (const int64_t* tile = order; tile < order + count; tile += kTileColumns) {
      attend_tile(head, tile);
      for (int i = 0; i < kTileColumns && (!i || tile[i] != tile[i - 1]); ++i) {
        const Running& lanes = running_[i / kLanes];
        const float norm = std::sqrt(lanes.norm[i % kLanes]);
        if (norm < INFINITY) found.all_norms += norm;
        const float risks[] = {lanes.risks[0][i % kLanes], lanes.risks[1][i % kLanes], float(tile[i] == any)};
        for (int n = 0; n < Finding::kQueries; ++n) {
          if (risks[n] > highest[n]) highest[n] = risks[n], checked[n] = tile[i], found.norms[n] = norm;
        }
      }
    }
    compare(head, checked, found);
    return found;
  }

 private:
  // For a vector of queries. The sums are relative to 2 ** `origin`, which follows the highest score only loosely.
  struct Running {
    Floats scale, origin, sum;
    Floats top;       // The highest weight.
    Floats risks[2];  // Each block's highest weight, times its `steps`.
    Floats norm;      // The square of what the result's error is relative to.
  };

  float* result(int64_t query, int64_t head) const { return a_.out + (query * a_.heads + head) * a_.size; }
  const float* bias_of(int64_t query) const { return a_.bias + a_.group_of[query] * a_.keys; }

  void compare(int64_t head, const int64_t (&checked)[Finding::kQueries], Finding& found) const {
    const float *queries[Finding::kQueries], *biases[Finding::kQueries];
    for (int n = 0; n < Finding::kQueries; ++n) {
      queries[n] = head_.at(a_.q, checked[n], head), biases[n] = bias_of(checked[n]);
    }
    head_.attend_exactly(queries, biases, exact_);
    for (int n = 0; n < Finding::kQueries; ++n) {
      const float *got = result(checked[n], head), *want = exact_ + n * size_;
      double error = 0;
      for (int64_t i = 0; i < a_.size; ++i) error += double(got[i] - want[i]) * (got[i] - want[i]);
      found.errors[n] = std::sqrt(error);
    }
  }

  void attend_tile(int64_t head, const int64_t* queries) {
    float scales[kTileColumns];
    for (int i = 0; i < kTileColumns; ++i) prefetch(head_.at(a_.q, queries[i], head), 0, a_.size * sizeof(float));
    for (int i = 0; i < kTileColumns; ++i) {
      scales[i] = head_.round_query(head_.at(a_.q, queries[i], head), rounder_, i).scale * head_.score_scale();
      prefetch<kSecondLevel>(result(queries[i], head), 0, a_.size * sizeof(float));
    }
    rounder_.store(size_, queries_);
    std::memset(outputs_, 0, size_ * kTileVectors * sizeof(Floats));
    for (int v = 0; v < kTileVectors; ++v) {
      running_[v] = Running();
      running_[v].scale = read<Floats>(scales + v * kLanes), running_[v].origin = splat(-__FLT_MAX__);
    }

    const float* const given = bias_of(*queries);
    for (int64_t first = 0; first < a_.keys; first += kKeyBlock) {
      float bias[kKeyBlock];
      for (int key = 0; key < kKeyBlock; key += kLanes) {
        write(bias + key, head_.bias_at(given, first + key) + read<Floats>(head_.key_biases + first + key));
      }
      int count = kKeyBlock;
      while (count && bias[count - 1] == -INFINITY) --count;
      if (count) add_block(first, round_up(count, kTileRows), bias);
    }
    for (int v = 0; v < kTileVectors; ++v) finish(head, queries + v * kLanes, v);
  }

  // Adds `count` keys from `first` on.
  void add_block(int64_t first, int count, const float* bias) {
    const int64_t size = size_;
    Floats *const scores = scores_, *const outputs = outputs_;
    Floats peak[kTileVectors], factor[kTileVectors], total[kTileVectors];
    UNROLL for (int v = 0; v < kTileVectors; ++v) peak[v] = splat(-__FLT_MAX__);
    for (int key = 0; key < count; key += kTileRows) {
      TileSums products;
      const Rounded* rows = head_.key_rows + first + key;
      const int8_t* keys = head_.key_bytes + (first + key) * size;
      multiply_bytes(rows, keys, queries_, size, keys + kTileRows * size, products);
      UNROLL for (int v = 0; v < kTileVectors; ++v) {
        const Floats scale = running_[v].scale;
        Floats own[kTileRows];
        UNROLL for (int n = 0; n < kTileRows; ++n) {
          own[n] = fma(to_floats(products[n][v]) * scale, splat(rows[n].scale), splat(bias[key + n]));
          scores[(key + n) * kTileVectors + v] = own[n];
        }
        UNROLL for (int n = 0; n < kTileRows; n += 2) peak[v] = larger(peak[v], larger(own[n], own[n + 1]));
      }
    }

    Ints* const weights = weights_;
    UNROLL for (int v = 0; v < kTileVectors; ++v) {
      Floats sum = {};
      for (int key = 0; key < count; key += 4) {
        Floats own[4];
        UNROLL for (int i = 0; i < 4; ++i) own[i] = weight_of(scores[(key + i) * kTileVectors + v] - peak[v]);
        sum += (own[0] + own[1]) + (own[2] + own[3]);
        const auto rounded = [&](int i) LAMBDA { return Ints(own[i] + kToInteger); };
        const Ints a = rounded(0), b = rounded(1), c = rounded(2), d = rounded(3);
        Ints* const word = weights + key / kWordKeys * kTileVectors + v;
        // Above its byte, each has only bits from the 22nd on.
        if (kValueBytes) *word = Ints(((Words(a) | Words(b) << 8) & 0xffff) | Words(c) << 16 | Words(d) << 24);
        else word[0] = pair_up(a, b), word[kTileVectors] = pair_up(c, d);
      }
      Running& running = running_[v];
      const Ints is_far = peak[v] > running.origin + 16;
      if (largest(is_far & Ints(splat(1)))) move_origin(v, is_far ? peak[v] : running.origin);
      factor[v] = power_of_two(peak[v] - running.origin), running.top = larger(running.top, factor[v]);
      running.sum += total[v] = sum * factor[v];
      UNROLL for (int kind = 0; kind < 2; ++kind) {
        running.risks[kind] = fma(factor[v], splat(head_.steps[first / kKeyBlock * 2 + kind]), running.risks[kind]);
      }
    }

    static constexpr Rounded kNoStart[kTileRows] = {};
    const float *const scales = head_.value_scales + first / kKeyBlock * 2 * size, *const means = scales + size;
    for (int64_t feature = 0; feature < size; feature += kTileRows) {
      TileSums sums;
      const int32_t* values = head_.values + (first * size + feature * kKeyBlock) / kWordKeys;
      if (kValueBytes) {
        const auto bytes = [](const void* words) { return static_cast<const int8_t*>(words); };
        multiply_bytes(kNoStart, bytes(values), bytes(weights), count, values + kTileRows * kKeyBlock / 4, sums);
      } else {
        multiply_shorts(reinterpret_cast<const int16_t*>(values), weights, count / 2, sums);
      }
      UNROLL for (int n = 0; n < kTileRows; ++n) {
        const Floats scale = splat(scales[feature + n]), mean = splat(means[feature + n]);
        UNROLL for (int v = 0; v < kTileVectors; ++v) {
          Floats& out = outputs[(feature + n) * kTileVectors + v];
          out = fma(to_floats(sums[n][v]) * scale, factor[v], fma(mean, total[v], out));
        }
      }
    }
  }

  NO_INLINE void move_origin(int v, Floats origin) {
    Running& running = running_[v];
    const Floats rescale = power_of_two(running.origin - origin);
    running.origin = origin;
    for (Floats* sum : {&running.sum, &running.top, running.risks, running.risks + 1}) *sum *= rescale;
    for (int64_t feature = 0; feature < size_; ++feature) outputs_[feature * kTileVectors + v] *= rescale;
  }

  // A query that sees nothing gets zeros, as from torch. 0 times a scale shows if a query or a key is not finite.
  void finish(int64_t head, const int64_t* queries, int v) {
    Running& running = running_[v];
    const Floats zero = 0 * running.scale * running.risks[0], share = 1 / running.sum + zero;
    Floats squares = {}, centred_squares = {};
    for (int64_t feature = 0; feature < a_.size; feature += kLanes) {
      Floats square[kLanes];
      UNROLL for (int i = 0; i < kLanes; ++i) {
        const Floats centred = outputs_[(feature + i) * kTileVectors + v] * share;
        square[i] = running.sum == 0 ? zero : centred + head_.value_means()[feature + i];
        squares = fma(square[i], square[i], squares), centred_squares = fma(centred, centred, centred_squares);
      }
      transpose_square(square);
      for (int i = 0; i < kLanes; ++i) write_upto(result(queries[i], head) + feature, a_.size - feature, square[i]);
    }
    centred_squares += 1e-6f * squares;  // An offset that all the values share must not hide an error.
    running.norm = centred_squares < squares ? centred_squares : squares;
    // An error in the scores changes nothing while one key has all the weight.
    running.risks[0] *= share * running.scale * (1 - running.top * share * kTopWeight);
    running.risks[1] *= share;
  }

  const Int8Attention& a_;
  Int8Head head_;
  const int64_t size_;
  const ColumnRounder rounder_;
  const Scratch<int8_t> queries_;  // [size][kTileColumns], in runs.
  const Scratch<Floats> outputs_;  // [size][kTileVectors]
  const Scratch<Floats> scores_;   // [kKeyBlock][kTileVectors]
  const Scratch<Ints> weights_;    // [words][kTileVectors]
  const Scratch<float> exact_;
  Running running_[kTileVectors];
  int64_t rounded_ = -1;  // The head that `head_` holds.
};

// Puts the queries of each group in tiles of their own, the last of which repeats a query. Returns their number.
inline int64_t sort_queries(const Int8Attention& a, int64_t* order) {
  int64_t count = 0;
  for (int64_t group = 0; group < a.groups; ++group) {
    for (int64_t query = 0; query < a.queries; ++query) {
      if (a.group_of[query] == group) order[count++] = query;
    }
    for (; count % kTileColumns; ++count) order[count] = order[count - 1];
  }
  return count / kTileColumns;
}

inline bool int8_attention(const Int8Attention& a) {
  const Scratch<int64_t> order(a.queries + a.groups * kTileColumns);
  if (!order) return false;
  // A thread rounds the head that it works on, so heads are split only as far as it takes to keep all threads busy.
  const int64_t tiles = sort_queries(a, order), even = a.threads / std::gcd(a.threads, a.heads);
  const int64_t parts = std::min({tiles, even, divide_up(4 * a.threads, a.heads)}), count = a.heads * parts;
  const Scratch<Finding> findings(count);
  Tasks tasks(count, 1, a.threads);
  const auto work = [&] {
    Int8Attender attender(a);
    if (!attender) return false;
    tasks.drain([&](int64_t task) {
      const int64_t first = task % parts * tiles / parts, last = (task % parts + 1) * tiles / parts;
      findings[task] = attender.attend(task / parts, order + first * kTileColumns, (last - first) * kTileColumns);
    });
    return true;
  };
  if (!findings || !tasks.share(work)) return false;

  // A head that adds nearly nothing to a token may be far off in its own terms.
  float usual = 0;
  for (int64_t task = 0; task < count; ++task) usual += findings[task].all_norms / (a.heads * a.queries);
  for (int64_t task = 0; task < count; ++task) {
    for (int n = 0; n < Finding::kQueries; ++n) {
      a.inexact[task / parts] |= findings[task].errors[n] > a.tolerance * std::max(findings[task].norms[n], usual);
    }
  }
  return true;
}
