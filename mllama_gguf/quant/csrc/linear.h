// Chooses the matmul for a type and a number of tokens.

template <class F>
bool by_floats(const Matmul& p) {
  return p.gemv ? in_parts(p, 16, kGemvTokens, float_gemv<F>) : wide::float_gemm(p);
}

template <class F>
bool by_integers(const Matmul& p) {
  const int64_t row_bytes = p.length * F::size / kBlock;
  if (p.tokens == 1) return integer_gemv<F>(p, row_bytes);
  return in_parts(p, 256, kTileTokens,
                  [&](const Matmul& part) { return IntegerGemm<F::top, F::span>(part, row_bytes, unpack<F>).run(); });
}

inline auto linear_for(int64_t type) -> bool (*)(const Matmul&) {
  switch (type) {
    case 1: return by_floats<F16>;
    case 2: return by_integers<Q4_0>;
    case 3: return by_integers<Q4_1>;
    case 6: return by_integers<Q5_0>;
    case 7: return by_integers<Q5_1>;
    case 8: return by_integers<Q8_0>;
    case 10: return by_integers<Q2_K>;
    case 11: return by_integers<Q3_K>;
    case 12: return by_integers<Q4_K>;
    case 13: return by_integers<Q5_K>;
    case 14: return by_integers<Q6_K>;
    case 16: return by_integers<IQ2_XXS>;
    case 17: return by_integers<IQ2_XS>;
    case 18: return by_integers<IQ3_XXS>;
    case 19: return by_integers<IQ1_S>;
    case 20: return by_integers<IQ4_NL>;
    case 21: return by_integers<IQ3_S>;
    case 22: return by_integers<IQ2_S>;
    case 23: return by_integers<IQ4_XS>;
    case 29: return by_integers<IQ1_M>;
    case 30: return by_floats<BF16>;
    case 34: return by_integers<TQ1_0>;
    case 35: return by_integers<TQ2_0>;
    case 39: return by_integers<MXFP4>;
    case 40: return by_integers<NVFP4>;
    default: return nullptr;
  }
}

inline bool supports(int64_t type) { return linear_for(type); }
inline bool linear(const Matmul& p) { return linear_for(p.type)(p); }

inline bool expand(const Matmul& p) {
  const auto widen = widener(p.type);
  return tasks_by_row(p.rows, 2 * p.length, p.threads).each([&](int64_t row) {
    widen(p.packed + 2 * row * p.length, p.length, p.out + row * p.length);
  });
}
