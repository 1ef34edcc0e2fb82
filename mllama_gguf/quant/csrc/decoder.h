// Whole decoder layers, over a KV cache. mllama/backends/cpu.py says why. No token's result depends on the other
// tokens, on their number, or on the number of threads.

inline void rms_norm(const float* x, int64_t width, const Norm& norm, float* out) {
  Floats squares = {};
  for (int64_t at = 0; at < width; at += kLanes) {
    const Floats values = at + kLanes <= width ? read<Floats>(x + at) : widen_last<F32>(x + at, width - at);
    squares = fma(values, values, squares);
  }
  const float scale = 1 / std::sqrt(sum_lanes(squares) / width + float(norm.epsilon));
  for (int64_t i = 0; i < width; ++i) out[i] = x[i] * scale * norm.weight[i];
}

// Rotary embedding of x[heads, size], in place.
inline void rotate(float* x, int64_t heads, int64_t size, const float* rotation) {
  const float *cos = rotation, *sin = rotation + size;
  for (int64_t head = 0; head < heads; ++head, x += size) {
    for (int64_t i = 0; i < size; i += 2) {
      const float a = x[i], b = x[i + 1];
      x[i] = a * cos[i] + b * sin[i], x[i + 1] = b * cos[i + 1] + a * sin[i + 1];
    }
  }
}

INLINE Floats swiglu(Floats gate, Floats up) {
  const Floats small = power_of_two((gate < 0 ? gate : -gate) * kLog2E);
  return gate * (gate < 0 ? small : splat(1)) / (1 + small) * up;
}

// gate = silu(gate) * up.
inline void swiglu(float* gate, const float* up, int64_t count) {
  int64_t at = 0;
  for (; at + kLanes <= count; at += kLanes) write(gate + at, swiglu(read<Floats>(gate + at), read<Floats>(up + at)));
  if (at < count) {
    const Floats last = swiglu(widen_last<F32>(gate + at, count - at), widen_last<F32>(up + at, count - at));
    std::memcpy(gate + at, &last, (count - at) * sizeof(float));
  }
}

// The stages that both kinds of layer share. Each returns whether it got its memory and its threads.
class LayerPass {
 public:
  LayerPass(const Residual& r, const KVCache& cache, const DecoderLayer& layer)
      : r_(r), cache_(cache), layer_(layer), tokens_(r.batch * r.queries), query_width_(r.heads * r.size) {}

  // `width` is about how many floats work(token) handles.
  template <class Work>
  bool for_each_token(int64_t width, Work work) const {
    return Tasks(tokens_, divide_up(kLeastFloats, width), r_.threads).each(work);
  }

  bool multiply(const Matrix& matrix, const float* x, int64_t length, float* out, int64_t rows) const {
    const Matmul matmul = {r_.threads, matrix.type, matrix.packed, x, out, rows, length, tokens_, r_.queries == 1};
    bool ok = linear(matmul);
    for (const Lora* lora = matrix.lora; ok && lora; lora = lora->next) ok = wide::add_lora(matmul, *lora);
    return ok;
  }

  // Leaves the normed input in `hidden`, and the queries in `q`.
  bool project_queries() const {
    return for_each_token(r_.width, [&](int64_t token) { normalize(token, layer_.attention_norm); }) &&
           multiply(layer_.q, r_.hidden, r_.width, r_.q, query_width_);
  }

  // Attention and the feed-forward network. add(token, stage) adds that token's part of `hidden` to the residual.
  template <class Add>
  bool finish(Add add) const {
    const int64_t head_bytes = r_.size * sizeof(float), token_bytes = r_.heads * head_bytes, inner = r_.ffn_width;
    const Heads q = {reinterpret_cast<uint8_t*>(r_.q), r_.queries * token_bytes, token_bytes, head_bytes};
    return attend({r_.threads, q, cache_, nullptr, r_.attended, r_.batch, r_.queries, r_.heads, r_.size}) &&
           multiply(layer_.output, r_.attended, query_width_, r_.hidden, r_.width) &&
           for_each_token(r_.width, [&](int64_t token) { add(token, 0), normalize(token, layer_.ffn_norm); }) &&
           multiply(layer_.gate, r_.hidden, r_.width, r_.gate, inner) &&
           multiply(layer_.up, r_.hidden, r_.width, r_.up, inner) &&
           for_each_token(inner, [&](int64_t t) { swiglu(r_.gate + t * inner, r_.up + t * inner, inner); }) &&
           multiply(layer_.down, r_.gate, inner, r_.hidden, r_.width) &&
           for_each_token(r_.width, [&](int64_t token) { add(token, 1); });
  }

  void add_scaled(int64_t token, float scale) const {
    for (int64_t i = token * r_.width, end = i + r_.width; i < end; ++i) r_.x[i] += scale * r_.hidden[i];
  }

 private:
  static constexpr int64_t kLeastFloats = 16 << 10;  // Fewer take a thread less time than it takes to wake it.

  void normalize(int64_t token, const Norm& norm) const {
    rms_norm(r_.x + token * r_.width, r_.width, norm, r_.hidden + token * r_.width);
  }

  const Residual& r_;
  const KVCache& cache_;
  const DecoderLayer& layer_;
  const int64_t tokens_, query_width_;
};

inline bool self_attention_layer(const SelfAttentionLayer& s) {
  const Residual& r = s.residual;
  const KVCache& cache = s.cache;
  const LayerPass pass(r, cache, s.layer);
  const int64_t key_width = cache.key_heads * r.size;
  const auto rotate_and_store = [&](int64_t token) {
    const int64_t row = token / r.queries, slot = cache.slot(row, s.positions[token]);
    float *k = s.new_keys + token * key_width, *v = s.new_values + token * key_width;
    rotate(r.q + token * r.heads * r.size, r.heads, r.size, s.rotation + token * 2 * r.size);
    rotate(k, cache.key_heads, r.size, s.rotation + token * 2 * r.size);
    for (int64_t head = 0; head < cache.key_heads; ++head) {
      std::memcpy(cache.keys.at(row, slot, head), k + head * r.size, r.size * sizeof(float));
      std::memcpy(cache.values.at(row, slot, head), v + head * r.size, r.size * sizeof(float));
    }
  };
  return pass.project_queries() && pass.multiply(s.k, r.hidden, r.width, s.new_keys, key_width) &&
         pass.multiply(s.v, r.hidden, r.width, s.new_values, key_width) &&
         pass.for_each_token(r.width, rotate_and_store) &&
         pass.finish([&](int64_t token, int) { pass.add_scaled(token, 1); });
}

// A token whose row of the mask is fully masked passes unchanged.
inline bool cross_attention_layer(const CrossAttentionLayer& c) {
  const Residual& r = c.residual;
  const LayerPass pass(r, c.cache, c.layer);
  const auto normalize_queries = [&](int64_t token) {
    float* q = r.q + token * r.heads * r.size;
    for (int64_t head = 0; head < r.heads; ++head, q += r.size) rms_norm(q, r.size, c.q_norm, q);
  };
  return pass.project_queries() && pass.for_each_token(r.width, normalize_queries) &&
         pass.finish([&](int64_t token, int stage) {
           const bool sees = std::memchr(c.cache.visible + token * c.cache.window, 1, c.cache.window);
           if (sees) pass.add_scaled(token, stage ? *c.ffn_gate : *c.attention_gate);
         });
}
