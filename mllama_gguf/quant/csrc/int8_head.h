// One head's keys and values, rounded for attention.
//
// Queries, keys and values lose their means first. Softmax ignores that of the keys, that of the queries meets the keys
// as floats (SageAttention), and that of each block of values meets the sum of its weights before those are rounded.
// Queries and keys are then balanced and rotated, as for a linear layer.

constexpr int kKeyBlock = 128;
constexpr int kHeadSample = 32;  // Queries, keys and values that a head's statistics are of.

// The weights are relative to their block's highest score, and not to the highest of all, beside which thousands of
// small ones would each round to 0. Bytes serve where a weight can have all 8 bits. A block's products fit in 31.
constexpr bool kValueBytes = kVectorZero && !kPairsSaturate;
constexpr int kWordKeys = kValueBytes ? 4 : 2;
constexpr float kTopValue = kValueBytes ? 127 : 2047, kTopWeight = kValueBytes ? 255 : 8000;

class Int8Head {
 public:
  const int64_t size, keys;  // With their padding.
  const Scratch<Rounded> key_rows;
  const Scratch<int8_t> key_bytes;    // [tiles][size][kTileRows], in runs.
  const Scratch<float> key_biases;    // Their scores with the queries' mean.
  const Scratch<int32_t> values;      // [blocks][tiles of features][words][kTileRows]
  const Scratch<float> value_scales;  // [blocks][2][size]: the scales, and the means.
  const Scratch<float> steps;         // [blocks][2]: the largest scale of a key, and that of a feature of the values.
  float largest_key_scale = 0;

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
    head_ = head, largest_key_scale = 0;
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
          UNROLL for (int n = 0; n < Count; ++n) totals[n] =
              fma(splat(weights[n][key]), read<Floats>(value), totals[n]);
        }
        UNROLL for (int n = 0; n < Count; ++n) write(out + n * size + i, read<Floats>(out + n * size + i) + totals[n]);
      }
    }
    for (int n = 0; n < Count; ++n) {
      for (int64_t i = 0; i < size; ++i)
        out[n * size + i] = sums[n] ? out[n * size + i] / sums[n] + value_means()[i] : 0;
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
    const int64_t real = a_.size, padded = size, ahead = 24 * x.slot_stride;
    float* out = row(kBlock);
    for (int64_t key = first; key < first + kKeyBlock; ++key, out += padded) {
      const float* const given = at(x, std::min(key, a_.keys - 1), head_);
      for (int64_t i = 0; i < padded; i += kLanes) {
        prefetch<kSecondLevel>(given + i, ahead, 1);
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

  void round_keys(int64_t first) {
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
    largest_key_scale = std::max(largest_key_scale, Floats(step)[0]);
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
