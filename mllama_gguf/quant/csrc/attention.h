// Attention with online softmax, in one pass over the keys. Each lane holds a query, so softmax never crosses lanes,
// and a query's result does not depend on the other queries. The queries of all heads that share a key head go
// together, and keys that none of them sees are skipped.

constexpr float kLog2E = 1.44269504f;
constexpr int kChunkKeys = 96;  // The softmax is rescaled once for each chunk of the window.

// 2 ** x for x <= 0, to a relative 2e-7. It is 0 from -125 down, so no result is subnormal.
INLINE Floats power_of_two(Floats x) {
  const Floats shifted = x + 0x1.8p23f, fraction = x - (shifted - 0x1.8p23f);
  Floats power = splat(1.5403530e-4f);
  for (float term : {1.3400432e-3f, 9.6181291e-3f, 5.5503272e-2f, 2.4022651e-1f, 6.9314721e-1f, 1.0f}) {
    power = fma(power, fraction, splat(term));
  }
  return x <= -125 ? Floats{} : power * Floats((Words(shifted) + 127) << 23);
}

// One thread's work space. A tile is V vectors of queries, and meets N keys, or N of a value's features, at a time.
template <int V, int N>
class Attender {
 public:
  static constexpr int kTile = V * kLanes, kTiles = 16, kRows = kTiles * kTile, kKeys = kChunkKeys;

  explicit Attender(const Attention& a)
      : a_(a),
        group_(a.heads / a.cache.key_heads),
        size_(round_up(a.size, N)),
        vectors_(2 * kTiles * size_ * V),
        floats_(2 * kKeys * size_) {
    if (floats_) std::memset(floats_, 0, 2 * kKeys * size_ * sizeof(float));
  }

  bool has_memory() const { return vectors_ && floats_; }

  // Rows count a key head's queries, by position and then by head. This does kRows of them, from `first` on.
  void attend(int64_t batch, int64_t key_head, int64_t first) {
    batch_ = batch, key_head_ = key_head, first_ = first;
    rows_ = std::min<int64_t>(a_.queries * group_ - first, kRows);
    const int tiles = divide_up(rows_, kTile);
    begin(tiles);
    for (int64_t key = 0; key < a_.cache.window; key += kKeys) {
      int count = std::min<int64_t>(a_.cache.window - key, kKeys);
      for (int i = 0; i < count; ++i) bias_[i] = a_.bias ? a_.bias[batch * a_.cache.window + key + i] * kLog2E : 0;
      while (count && bias_[count - 1] == -INFINITY) --count;
      bool loaded = false;
      for (int tile = 0; tile < tiles && count; ++tile) {
        const Visibility seen = visibility(tile, key, count);
        if (seen == kNone) continue;
        if (!loaded) load(key, count), loaded = true;
        score(tile, count);
        if (seen == kSome) hide(tile, key, count);
        accumulate(tile, count);
      }
    }
    finish();
  }

 private:
  enum Visibility { kNone, kSome, kAll };

  Floats* queries(int tile) const { return vectors_ + tile * size_ * V; }  // [size][V]
  Floats* outputs(int tile) const { return queries(kTiles + tile); }
  float* keys() const { return floats_; }  // [kKeys][size]
  float* values() const { return floats_ + kKeys * size_; }
  int64_t position(int row) const { return (first_ + row) / group_; }
  int64_t head(int row) const { return key_head_ * group_ + (first_ + row) % group_; }
  int rows_in(int tile) const { return std::min(rows_ - tile * kTile, kTile); }
  const uint8_t* visible(int row) const {
    return a_.cache.visible + (batch_ * a_.queries + position(row)) * a_.cache.window;
  }

  void begin(int tiles) {
    std::memset(queries(0), 0, tiles * size_ * V * sizeof(Floats));
    std::memset(outputs(0), 0, tiles * size_ * V * sizeof(Floats));
    const float scale = kLog2E / std::sqrt(float(a_.size));
    for (int row = 0; row < rows_; ++row) {
      const uint8_t* query = a_.q.at(batch_, position(row), head(row));
      float* lane = reinterpret_cast<float*>(queries(row / kTile)) + row % kTile;
      for (int64_t i = 0; i < a_.size; ++i) lane[i * kTile] = read<float>(query + 4 * i) * scale;
    }
    for (int i = 0; i < tiles * V; ++i) peaks_[i] = splat(-__FLT_MAX__), sums_[i] = Floats{};
  }

  Visibility visibility(int tile, int64_t key, int count) const {
    if (!a_.cache.visible) return kAll;
    uint8_t any = 0, all = 1;
    for (int row = 0; row < rows_in(tile); ++row) {
      const uint8_t* sees = visible(tile * kTile + row) + key;
      for (int i = 0; i < count; ++i) any |= sees[i], all &= sees[i];
    }
    return all ? kAll : any ? kSome : kNone;
  }

  void load(int64_t key, int count) {
    const KVCache& cache = a_.cache;
    const auto widen = widener(cache.type);
    const int bytes = a_.size * (cache.type == kF32 ? 4 : 2);
    for (int i = 0; i < count; ++i) {
      const int64_t slot = cache.slot(batch_, key + i);
      const int64_t ahead = cache.slot(batch_, std::min(key + i + 8, cache.window - 1)) - slot;
      const uint8_t *k = cache.keys.at(batch_, slot, key_head_), *v = cache.values.at(batch_, slot, key_head_);
      prefetch(k, ahead * cache.keys.slot_stride, bytes), prefetch(v, ahead * cache.values.slot_stride, bytes);
      widen(k, a_.size, keys() + i * size_), widen(v, a_.size, values() + i * size_);
    }
  }

  void score(int tile, int count) {
    for (int key = 0; key < count; key += N) {
      Floats sums[N][V] = {};
      add_products(sums, keys() + key * size_, size_, 1, queries(tile), a_.size);
      UNROLL for (int n = 0; n < N; ++n) {
        UNROLL for (int v = 0; v < V; ++v) scores_[key + n][v] = sums[n][v] + bias_[key + n];
      }
    }
  }

  void hide(int tile, int64_t key, int count) {
    for (int row = 0; row < rows_in(tile); ++row) {
      const uint8_t* sees = visible(tile * kTile + row) + key;
      for (int i = 0; i < count; ++i) {
        if (!sees[i]) scores_[i][row / kLanes][row % kLanes] = -INFINITY;
      }
    }
  }

  // Turns the scores into weights, relative to the highest score so far, and adds the weighted values.
  void accumulate(int tile, int count) {
    Floats peak[V], rescale[V], sum[V] = {};
    UNROLL for (int v = 0; v < V; ++v) peak[v] = peaks_[tile * V + v];
    for (int i = 0; i < count; ++i) {
      UNROLL for (int v = 0; v < V; ++v) peak[v] = larger(scores_[i][v], peak[v]);
    }
    for (int i = 0; i < count; ++i) {
      UNROLL for (int v = 0; v < V; ++v) sum[v] += scores_[i][v] = power_of_two(scores_[i][v] - peak[v]);
    }
    UNROLL for (int v = 0; v < V; ++v) {
      rescale[v] = power_of_two(peaks_[tile * V + v] - peak[v]);
      peaks_[tile * V + v] = peak[v];
      sums_[tile * V + v] = fma(sums_[tile * V + v], rescale[v], sum[v]);
    }
    for (int64_t feature = 0; feature < size_; feature += N) {
      Floats sums[N][V] = {}, *out = outputs(tile) + feature * V;
      add_products(sums, values() + feature, 1, size_, scores_[0], count);
      UNROLL for (int n = 0; n < N; ++n) {
        UNROLL for (int v = 0; v < V; ++v) out[n * V + v] = fma(out[n * V + v], rescale[v], sums[n][v]);
      }
    }
  }

  // A query that sees nothing gets zeros, as from torch.
  void finish() const {
    for (int row = 0; row < rows_; ++row) {
      const float sum = sums_[row / kLanes][row % kLanes], share = sum == 0 ? 0 : 1 / sum;
      const float* lane = reinterpret_cast<float*>(outputs(row / kTile)) + row % kTile;
      float* out = a_.out + ((batch_ * a_.queries + position(row)) * a_.heads + head(row)) * a_.size;
      for (int64_t i = 0; i < a_.size; ++i) out[i] = lane[i * kTile] * share;
    }
  }

  const Attention& a_;
  const int64_t group_, size_;
  const Scratch<Floats> vectors_;
  const Scratch<float> floats_;
  int64_t batch_, key_head_, first_;
  int rows_;
  float bias_[kKeys] = {};
  Floats scores_[kKeys][V], peaks_[kTiles * V], sums_[kTiles * V];
};

template <class A>
bool attend_with(const Attention& a) {
  const int64_t parts = divide_up(a.queries * (a.heads / a.cache.key_heads), A::kRows);
  Tasks tasks(a.batch * a.cache.key_heads * parts, 1, a.threads);
  return tasks.share([&] {
    A attender(a);
    if (!attender.has_memory()) return false;
    tasks.drain([&](int64_t i) {
      attender.attend(i / parts / a.cache.key_heads, i / parts % a.cache.key_heads, i % parts * A::kRows);
    });
    return true;
  });
}

// A tile of 3 x 4 would take all of 16 registers, and Clang then keeps one of its sums in memory.
using WideTile = std::conditional_t<kRegisters == 16, Attender<2, 6>, Attender<3, kRegisters / 4>>;
inline bool many_queries(const Attention& a) { return attend_with<WideTile>(a); }

#include "decode_attention.h"
