// Attention for the few queries of a decoding step, which would leave most of Attender's lanes empty. Here lanes hold
// keys for the scores, and features for the values. Every sum keeps Attender's order, so both give the same bits.
//
// A thread takes one key head of several tokens through the window, a chunk at a time. Tokens whose slots agree within
// a chunk read it once: drafted tokens, questions about one image, and requests with a common prefix.

constexpr int kDecodeTokens = 32;

// How to read keys and values of one type.
struct KVReader {
  int bytes;
  decltype(&fill_columns<F32>) fill_keys;
  decltype(&fill_rows<F32>) fill_values;

  template <class F>
  static KVReader of() {
    return {F::bytes, fill_columns<F>, fill_rows<F>};
  }

  static KVReader of(int64_t type) { return type == kF32 ? of<F32>() : type == kF16 ? of<F16>() : of<BF16>(); }
};

class DecodeAttender {
 public:
  // Tokens count the batch's rows and then their positions. It takes up to `tokens` of them at a time.
  DecodeAttender(const Attention& a, int64_t tokens)
      : a_(a),
        reader_(KVReader::of(a.cache.type)),
        group_(a.heads / a.cache.key_heads),
        size_(round_up(a.size, kStripColumns)),
        stride_(2 * size_ + kChunkKeys + kStripColumns),
        rows_(tokens * group_ * stride_),
        softmaxes_(tokens * group_),
        tiles_(tokens * group_),
        strip_(std::max<int64_t>(size_, kChunkKeys) * kStripVectors) {}

  bool has_memory() const { return rows_ && softmaxes_ && tiles_ && strip_; }

  void attend(int64_t key_head, int64_t first, int tokens) {
    key_head_ = key_head, first_ = first, tokens_ = tokens;
    begin();
    for (key_ = 0; key_ < a_.cache.window; key_ += kChunkKeys) {
      for (int token = 0; token < tokens; ++token) counts_[token] = keys_seen(token);
      for (int* longest; *(longest = std::max_element(counts_, counts_ + tokens));) {
        const int leader = longest - counts_, count = *longest;
        take_readers(leader);
        score(batch(leader), count);
        for (int i = 0; i < tile_count_; ++i) weigh(tiles_[i]);
        accumulate(batch(leader), count);
      }
    }
    finish();
  }

 private:
  struct Softmax {
    float peak, sum, rescale;
  };

  // Rows count queries, by token and then by head. A tile's rows all see the chunk's first `keys` keys and no more.
  struct Tile {
    int first, rows, keys;
  };

  float* query(int row) const { return rows_ + row * stride_; }  // [size]
  float* output(int row) const { return query(row) + size_; }    // [size]
  float* scores(int row) const { return output(row) + size_; }   // [kChunkKeys]
  int64_t batch(int token) const { return (first_ + token) / a_.queries; }
  int64_t head(int row) const { return key_head_ * group_ + row % group_; }
  const float* bias(int token) const { return a_.bias ? a_.bias + batch(token) * a_.cache.window + key_ : nullptr; }
  const uint8_t* visible(int token) const {
    return a_.cache.visible ? a_.cache.visible + (first_ + token) * a_.cache.window + key_ : nullptr;
  }

  void begin() {
    const float scale = kLog2E / std::sqrt(float(a_.size));
    for (int row = 0; row < tokens_ * group_; ++row) {
      const int token = row / group_;
      const uint8_t* given = a_.q.at(batch(token), (first_ + token) % a_.queries, head(row));
      float* scaled = query(row);
      for (int64_t i = 0, size = a_.size; i < size; ++i) scaled[i] = read<float>(given + 4 * i) * scale;
      std::memset(output(row), 0, size_ * sizeof(float));
      softmaxes_[row] = {-__FLT_MAX__, 0, 0};
    }
  }

  // The chunk's keys, without the hidden ones at its end.
  int keys_seen(int token) const {
    const uint8_t* sees = visible(token);
    const float* added = bias(token);
    int count = std::min<int64_t>(a_.cache.window - key_, kChunkKeys);
    while (count && ((sees && !sees[count - 1]) || (added && added[count - 1] == -INFINITY))) --count;
    return count;
  }

  bool same_keys(int64_t one, int64_t other, int count) const {
    const KVCache& cache = a_.cache;
    if (one == other) return true;
    if (!cache.slots || cache.keys.batch_stride || cache.values.batch_stride) return false;
    const int64_t* slots = cache.slots + key_;
    return !std::memcmp(slots + one * cache.window, slots + other * cache.window, count * sizeof *slots);
  }

  // Makes tiles of the tokens whose keys are the first of the leader's, and marks those tokens as done.
  void take_readers(int leader) {
    for (int token = 0; token < tokens_; ++token) {
      const int keys = counts_[token];
      taken_[token] = keys && same_keys(batch(token), batch(leader), keys) ? keys : 0;
      counts_[token] -= taken_[token];
    }
    tile_count_ = 0;
    for (int token = 0, end = 0; token < tokens_; token = end) {
      while (end < tokens_ && taken_[end] == taken_[token]) ++end;
      for (int row = token * group_; taken_[token] && row < end * group_; row += tiles_[tile_count_++].rows) {
        tiles_[tile_count_] = {row, strip_rows(end * group_ - row), taken_[token]};
      }
    }
  }

  void locate(const Heads& heads, int64_t batch, int64_t first, int count, const uint8_t** out) const {
    const uint8_t* start = heads.at(batch, 0, key_head_);
    for (int i = 0; i < count; ++i) out[i] = start + a_.cache.slot(batch, first + i) * heads.slot_stride;
  }

  // The values arrive meanwhile.
  void score(int64_t batch, int count) {
    const int padded = round_up(count, kStripColumns);
    locate(a_.cache.keys, batch, key_, count, keys_), locate(a_.cache.values, batch, key_, count, values_);
    std::fill(keys_ + count, keys_ + padded, keys_[0]);
    if (key_ == 0) Lookahead(keys_, count, a_.size * reader_.bytes, 1).advance(1);
    Lookahead ahead(values_, count, a_.size * reader_.bytes, padded / kStripColumns * a_.size * (1 + tile_count_));
    for (int key = 0; key < count; key += kStripColumns) {
      reader_.fill_keys(keys_ + key, a_.size, strip_, ahead);
      for (int i = 0; i < tile_count_; ++i) {
        const Tile tile = tiles_[i];
        if (key >= tile.keys) continue;
        StripProducts sums;
        multiply_strip(query(tile.first), tile.rows, stride_, strip_, a_.size, sums, ahead);
        for (int n = 0; n < tile.rows; ++n) {
          UNROLL for (int v = 0; v < kStripVectors; ++v) write(scores(tile.first + n) + key + v * kLanes, sums[n][v]);
        }
      }
    }
  }

  void mask(int token, uint32_t count, float* scores) const {
    if (const float* added = bias(token)) {
      for (uint32_t i = 0; i < count; ++i) scores[i] += added[i] * kLog2E;
    }
    if (const uint8_t* sees = visible(token); sees && std::memchr(sees, 0, count)) {
      for (uint32_t i = 0; i < count; ++i) scores[i] = sees[i] ? scores[i] : -INFINITY;
    }
    if (count % kLanes) write(scores + count, splat(-INFINITY));
  }

  // Turns the scores into weights, relative to the highest score so far.
  void weigh(const Tile tile) {
    for (int row = tile.first; row < tile.first + tile.rows; ++row) {
      float* own = scores(row);
      Softmax& softmax = softmaxes_[row];
      mask(row / int(group_), tile.keys, own);
      Floats peaks = splat(softmax.peak);
      for (int i = 0; i < tile.keys; i += kLanes) peaks = larger(read<Floats>(own + i), peaks);
      const float peak = largest_lane(peaks);
      for (int i = 0; i < tile.keys; i += kLanes) write(own + i, power_of_two(read<Floats>(own + i) - peak));
      softmax.rescale = power_of_two(splat(softmax.peak - peak))[0];
      softmax.peak = peak;
    }
    // Each sum is one chain of additions, so four go side by side.
    for (int first = tile.first, last = first + tile.rows - 1; first <= last; first += 4) {
      float sums[4] = {};
      NO_UNROLL for (int i = 0; i < tile.keys; ++i) {
        UNROLL for (int n = 0; n < 4; ++n) sums[n] += scores(std::min(first + n, last))[i];
      }
      for (int n = 0; n < 4 && first + n <= last; ++n) {
        Softmax& softmax = softmaxes_[first + n];
        softmax.sum = fma(splat(softmax.sum), splat(softmax.rescale), splat(sums[n]))[0];
      }
    }
  }

  static INLINE float largest_lane(Floats values) {
    float lanes[kLanes];
    write(lanes, values);
    UNROLL for (int half = kLanes / 2; half; half /= 2) {
      UNROLL for (int i = 0; i < half; ++i) lanes[i] = std::max(lanes[i], lanes[i + half]);
    }
    return lanes[0];
  }

  // Adds the weighted values. The next chunk's keys arrive meanwhile.
  void accumulate(int64_t batch, int count) {
    const int next = std::clamp<int64_t>(a_.cache.window - key_ - kChunkKeys, 0, kChunkKeys);
    locate(a_.cache.keys, batch, key_ + kChunkKeys, next, keys_);
    Lookahead ahead(keys_, next, a_.size * reader_.bytes, size_ / kStripColumns * count * (1 + tile_count_));
    for (int64_t feature = 0; feature < size_; feature += kStripColumns) {
      reader_.fill_values(values_, count, feature, a_.size, strip_, ahead);
      for (int i = 0; i < tile_count_; ++i) {
        const Tile tile = tiles_[i];
        StripProducts sums;
        multiply_strip(scores(tile.first), tile.rows, stride_, strip_, tile.keys, sums, ahead);
        for (int n = 0; n < tile.rows; ++n) {
          const Floats rescale = splat(softmaxes_[tile.first + n].rescale);
          Floats* out = reinterpret_cast<Floats*>(output(tile.first + n) + feature);
          UNROLL for (int v = 0; v < kStripVectors; ++v) out[v] = fma(out[v], rescale, sums[n][v]);
        }
      }
    }
  }

  // A query that sees nothing gets zeros, as from torch.
  void finish() const {
    for (int row = 0; row < tokens_ * group_; ++row) {
      const float sum = softmaxes_[row].sum, share = sum == 0 ? 0 : 1 / sum, *own = output(row);
      float* out = a_.out + ((first_ + row / group_) * a_.heads + head(row)) * a_.size;
      for (int64_t i = 0; i < a_.size; ++i) out[i] = own[i] * share;
    }
  }

  const Attention& a_;
  const KVReader reader_;
  const int64_t group_, size_, stride_;
  const Scratch<float> rows_;  // Each has room after its scores for `mask` to write a whole vector.
  const Scratch<Softmax> softmaxes_;
  const Scratch<Tile> tiles_;
  const Scratch<Floats> strip_;
  int64_t key_head_, first_, key_;
  int tokens_, tile_count_;
  int counts_[kDecodeTokens], taken_[kDecodeTokens];  // Each token's keys in this chunk: still to read, and being read.
  const uint8_t *keys_[kChunkKeys], *values_[kChunkKeys];
};

// Tokens stay together, to share their reads, unless that would leave threads idle.
inline bool decode_attention(const Attention& a) {
  const int64_t tokens = a.batch * a.queries, key_heads = a.cache.key_heads;
  const int64_t even = a.threads / std::gcd(a.threads, key_heads);  // So many parts give each thread as many tasks.
  const int64_t step = divide_up(tokens, std::max(even, divide_up(tokens, kDecodeTokens)));
  const int64_t parts = divide_up(tokens, step);
  Tasks tasks(key_heads * parts, 1, a.threads);
  return tasks.share([&] {
    DecodeAttender attender(a, step);
    if (!attender.has_memory()) return false;
    tasks.drain([&](int64_t i) {
      const int64_t first = i % parts * step;
      attender.attend(i / parts, first, std::min(step, tokens - first));
    });
    return true;
  });
}
