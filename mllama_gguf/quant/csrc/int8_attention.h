// Attention among many tokens, with online softmax: scores in int8, and weighted values in 8 or 16 bits. Each lane
// holds a query.
//
// Some inputs defeat that, such as a key far larger than the rest. So the queries of each head that rounding puts most
// at risk are also computed in floats.

// kTopWeight * 2 ** x for x <= 0, as two factors, so that one instruction can multiply them and add.
// The first has x in fixed point as its bits, which is right where x is whole. The second mends it in between.
struct Weight {
  Floats rough, mend;

  INLINE explicit Weight(Floats x) {
    const Floats lowest = splat(0x1p-40f), fixed = fma(x, splat(0x1p23f), splat(127 * 0x1p23f));
    const Ints bits = __builtin_convertvector(fixed, Ints);  // Past an integer's range, it is the lowest one.
    rough = Floats(bits > Ints(lowest) ? bits : Ints(lowest));
    const Floats mantissa = Floats((Words(rough) & 0x7fffff) | Words(splat(1)));
    if (kValueBytes) mend = polynomial(mantissa, {0.23290752f, -0.69186044f, 1.4520903f});
    else mend = polynomial(mantissa, {0.082388604f, -0.59724424f, 1.7833512f, -2.4049509f, 2.1362332f});
  }

  INLINE Ints rounded() const { return Ints(fma(rough, mend, splat(kToInteger))); }

  template <int Count>
  static INLINE Floats polynomial(Floats x, const float (&terms)[Count]) {
    Floats sum = splat(terms[0] * kTopWeight);
    UNROLL for (int i = 1; i < Count; ++i) sum = fma(sum, x, splat(terms[i] * kTopWeight));
    return sum;
  }
};

// What the check found among some of one head's queries.
struct Finding {
  static constexpr int kQueries = 3;  // The one most at risk from the keys' rounding, from the values', and any other.
  float errors[kQueries], norms[kQueries];
  float all_norms;
  float score_error;  // The most that is expected between a query and a key, in powers of 2.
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
      attend_tile(head, tile, found);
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

  void attend_tile(int64_t head, const int64_t* queries, Finding& found) {
    float scales[kTileColumns];
    for (int i = 0; i < kTileColumns; ++i) prefetch(head_.at(a_.q, queries[i], head), 0, a_.size * sizeof(float));
    for (int i = 0; i < kTileColumns; ++i) {
      const Rounded query = head_.round_query(head_.at(a_.q, queries[i], head), rounder_, i);
      scales[i] = query.scale * head_.score_scale();
      const float error = std::abs(scales[i]) * head_.largest_key_scale * std::sqrt(query.squares / 6);
      found.score_error = std::max(found.score_error, error);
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
      Floats sums[4] = {};
      for (int key = 0; key < count; key += 4) {
        const auto rounded = [&](int i) LAMBDA {
          const Weight weight(scores[(key + i) * kTileVectors + v] - peak[v]);
          return sums[i] = fma(weight.rough, weight.mend, sums[i]), weight.rounded();
        };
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
      running.sum += total[v] = (sums[0] + sums[1] + sums[2] + sums[3]) * factor[v];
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
    // Past this, the rounded scores cannot tell which queries are at risk.
    a.inexact[task / parts] |= findings[task].score_error > 6 * a.tolerance;
    for (int n = 0; n < Finding::kQueries; ++n) {
      a.inexact[task / parts] |= findings[task].errors[n] > a.tolerance * std::max(findings[task].norms[n], usual);
    }
  }
  return true;
}
