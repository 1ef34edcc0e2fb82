// One new token for each row of a batch, through some decoder layers. model/step.py says why.

inline void rms_norm(const Step& s, const Norm& norm, float* out) {
  const float* x = s.x;
  for (int64_t row = 0; row < s.batch; ++row, x += s.width, out += s.width) {
    Floats squares = {};
    for (int64_t at = 0; at < s.width; at += kLanes) {
      const Floats values = at + kLanes <= s.width ? read<Floats>(x + at) : widen_last<F32>(x + at, s.width - at);
      squares = fma(values, values, squares);
    }
    const float scale = 1 / std::sqrt(sum_lanes(squares) / s.width + float(norm.epsilon));
    for (int64_t i = 0; i < s.width; ++i) out[i] = x[i] * scale * norm.weight[i];
  }
}

// x is [batch, heads, size].
inline void rotate(const Step& s, float* x, int64_t heads) {
  for (int64_t head = 0; head < s.batch * heads; ++head, x += s.size) {
    const float *cos = s.rotation + head / heads * 2 * s.size, *sin = cos + s.size;
    for (int64_t i = 0; i < s.size; i += 2) {
      const float a = x[i], b = x[i + 1];
      x[i] = a * cos[i] + b * sin[i], x[i + 1] = b * cos[i + 1] + a * sin[i + 1];
    }
  }
}

inline void remember(const Step& s, const float* x, const Heads& cache) {
  for (int64_t row = 0; row < s.batch; ++row) {
    for (int64_t head = 0; head < s.key_heads; ++head, x += s.size) {
      std::memcpy(cache.at(row, s.positions[row], head), x, s.size * sizeof *x);
    }
  }
}

// gate = silu(gate) * up, for a multiple of kLanes.
inline void gated_silu(float* gate, const float* up, int64_t count) {
  for (int64_t at = 0; at < count; at += kLanes) {
    const Floats x = read<Floats>(gate + at), small = power_of_two((x < 0 ? x : -x) * kLog2E);
    write(gate + at, x * (x < 0 ? small : splat(1)) / (1 + small) * read<Floats>(up + at));
  }
}

inline bool step(const Step& s) {
  const int64_t query_width = s.heads * s.size, key_width = s.key_heads * s.size, count = s.batch * s.width;
  const int64_t inner = round_up(s.batch * s.ffn_width, kLanes), bytes = s.size * sizeof(float);
  const Scratch<float> h(count), q(s.batch * query_width), k(s.batch * key_width), v(s.batch * key_width);
  const Scratch<float> mixed(s.batch * query_width), gate(inner), up(inner);
  if (!h || !q || !k || !v || !mixed || !gate || !up) return false;

  bool ok = true;
  const auto multiply = [&](const Matrix& matrix, const float* x, int64_t length, float* out, int64_t rows) {
    ok &= linear({s.threads, matrix.type, matrix.packed, x, out, rows, length, s.batch});
  };
  const auto add = [&](const float* change) {
    for (int64_t i = 0; i < count; ++i) s.x[i] += change[i];
  };
  const Heads queries = {reinterpret_cast<uint8_t*>(&*q), s.heads * bytes, 0, bytes};
  for (int64_t i = s.batch * s.ffn_width; i < inner; ++i) gate[i] = up[i] = 0;

  const Layer* layers = reinterpret_cast<const Layer*>(&s + 1);
  for (const Layer* layer = layers; ok && layer < layers + s.layers; ++layer) {
    rms_norm(s, layer->attention_norm, h);
    multiply(layer->q, h, s.width, q, query_width);
    multiply(layer->k, h, s.width, k, key_width);
    multiply(layer->v, h, s.width, v, key_width);
    rotate(s, q, s.heads), rotate(s, k, s.key_heads);
    remember(s, k, layer->keys), remember(s, v, layer->values);
    ok &= attend({s.threads, queries, layer->keys, layer->values, kF32, s.visible, nullptr, mixed, s.batch, 1, s.window,
                  s.heads, s.key_heads, s.size});
    multiply(layer->output, mixed, query_width, h, s.width);
    add(h);

    rms_norm(s, layer->ffn_norm, h);
    multiply(layer->gate, h, s.width, gate, s.ffn_width);
    multiply(layer->up, h, s.width, up, s.ffn_width);
    gated_silu(gate, up, inner);
    multiply(layer->down, gate, s.ffn_width, h, s.width);
    add(h);
  }
  return ok;
}
