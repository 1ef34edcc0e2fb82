// Chooses the matmul for a type and a number of tokens.

template <class F>
bool by_floats(const Matmul& p) {
  return p.gemv ? in_parts(p, 16, kGemvTokens, float_gemv<F>) : wide::float_gemm(p);
}

template <class F>
bool by_integers(const Matmul& p) {
  return suits_gemv(p) ? integer_gemv<F>(p) : in_parts(p, 256, kTileTokens, integer_gemm<F>);
}

struct Routines {
  bool (*linear)(const Matmul&);
  void (*expand_row)(const uint8_t* packed, int64_t row, int64_t length, float* out);
};

template <class F>
constexpr Routines kOfFloats = {by_floats<F>, expand_floats<F>};

template <class F>
constexpr Routines kOfBlocks = {by_integers<F>, expand_blocks<F>};

inline Routines routines_for(int64_t type) {
  switch (type) {
    case 1: return kOfFloats<F16>;
    case 2: return kOfBlocks<Q4_0>;
    case 3: return kOfBlocks<Q4_1>;
    case 6: return kOfBlocks<Q5_0>;
    case 7: return kOfBlocks<Q5_1>;
    case 8: return kOfBlocks<Q8_0>;
    case 10: return kOfBlocks<Q2_K>;
    case 11: return kOfBlocks<Q3_K>;
    case 12: return kOfBlocks<Q4_K>;
    case 13: return kOfBlocks<Q5_K>;
    case 14: return kOfBlocks<Q6_K>;
    case 16: return kOfBlocks<IQ2_XXS>;
    case 17: return kOfBlocks<IQ2_XS>;
    case 18: return kOfBlocks<IQ3_XXS>;
    case 19: return kOfBlocks<IQ1_S>;
    case 20: return kOfBlocks<IQ4_NL>;
    case 21: return kOfBlocks<IQ3_S>;
    case 22: return kOfBlocks<IQ2_S>;
    case 23: return kOfBlocks<IQ4_XS>;
    case 29: return kOfBlocks<IQ1_M>;
    case 30: return kOfFloats<BF16>;
    case 34: return kOfBlocks<TQ1_0>;
    case 35: return kOfBlocks<TQ2_0>;
    case 39: return kOfBlocks<MXFP4>;
    case 40: return kOfBlocks<NVFP4>;
    case 41: return kOfBlocks<Q1_0>;
    case 42: return kOfBlocks<Q2_0>;
    case 43: return kOfFloats<F8_E4M3>;
    default: return {};
  }
}

inline bool supports(int64_t type) { return routines_for(type).linear; }
inline bool linear(const Matmul& p) { return p.transposed ? wide::float_gemm(p) : routines_for(p.type).linear(p); }

inline void expand_row(const Matrix& matrix, int64_t row, int64_t length, float* out) {
  routines_for(matrix.type).expand_row(matrix.packed, row, length, out);
}

inline bool expand(const Matmul& p) {
  return tasks_by_row(p.rows, 2 * p.length, p.threads).each([&](int64_t row) {
    expand_row({p.type, p.packed, nullptr}, row, p.length, p.out + row * p.length);
  });
}
