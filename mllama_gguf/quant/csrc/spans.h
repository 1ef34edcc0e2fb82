// The arithmetic of the matmuls with a block format, which is in integers.
//
// GEMV and GEMM give a token the same bits, because both sum in this order: each lane adds its spans from the start of
// the row to the end with `add_spans`, and then the lanes meet in `Results::write_sums`.

// kLanes spans of a token's activations, in the order of `span_in`.
template <int Span>
struct Activations {
  static constexpr int count = kLanes * Span, per_block = kBlock / count;
  Bytes quants[Span / 4];
  Floats scales;
  union {
    Floats minus_sums;  // For weights with mins: what those are multiplied by.
    Ints starts;        // For weights with a zero: where the integer sums start, so as to cancel it.
  };
};

// kLanes spans of each row of a stack. A weight is scale * quant - min, or scale * (quant - zero), or has neither.
template <int Top, int Span, bool Mins, bool Zero>
struct Weights {
  static constexpr int top = Top, span = Span;
  static constexpr bool has_mins = Mins, has_zero = Zero;
  StackBytes quants[Span / 4];
  StackFloats factors[1 + Mins];  // The scales, and the mins.
};

template <class F>
constexpr int kZero = F::top == kSigned ? kSignedZero : F::zero;

template <class F>
using WeightsOf = Weights<top_for(F::top), F::span, F::top != kSigned && !F::zero, kZero<F> != 0>;

// Adds to sums[s][n] the products of the quants of w[s] and x[n].
template <class W, int Stacks, int Tokens, class Sums>
INLINE void add_products(const W* w, const Activations<W::span>* x, Sums (&sums)[Stacks][Tokens]) {
  const auto add = [&](auto& partials, int first, int count) LAMBDA {
    UNROLL for (int i = first; i < first + count; ++i) {
      StackBytes weights[Stacks];  // Or Clang loads them again after each `in_order`.
      UNROLL for (int s = 0; s < Stacks; ++s) weights[s] = w[s].quants[i];
      UNROLL for (int n = 0; n < Tokens; ++n) {
        const StackBytes quants = stacked(x[n].quants[i]);
        UNROLL for (int s = 0; s < Stacks; ++s) partials[s][n] = accumulate<W::top>(partials[s][n], weights[s], quants);
      }
    }
  };
  if constexpr (std::is_same_v<Partial, Sums> && kRegisters < 32 && Stacks * Tokens == 1 && W::span > 16) {
    Partial odd[1][1] = {};  // In one long chain, each product would wait for the last.
    UNROLL for (int i = 0; i < W::span / 4; i += 2) add(sums, i, 1), add(odd, i + 1, 1);
    sums[0][0] += odd[0][0];
  } else if constexpr (std::is_same_v<Partial, Sums>) {
    add(sums, 0, W::span / 4);
  } else {
    // So many vectors of products fit in a Partial, whatever their values.
    constexpr int run = std::min(W::span / 4, INT16_MAX / (2 * W::top * 127));
    UNROLL for (int first = 0; first < W::span / 4; first += run) {
      Partial partials[Stacks][Tokens] = {};
      add(partials, first, run);
      UNROLL for (int s = 0; s < Stacks; ++s) {
        UNROLL for (int n = 0; n < Tokens; ++n) sums[s][n] = add_partial(sums[s][n], partials[s][n]);
      }
    }
  }
}

// Adds to totals[s * Stride + n], lane by lane, the products of w[s] and x[n].
template <int Stacks, int Tokens, int Stride, class W>
INLINE void add_spans(const W* w, const Activations<W::span>* x, StackFloats* totals) {
  StackInts sums[Stacks][Tokens];
  UNROLL for (int n = 0; n < Tokens; ++n) {
    UNROLL for (int s = 0; s < Stacks; ++s) sums[s][n] = W::has_zero ? stacked(x[n].starts) : kEmptySum + StackInts{};
  }
  add_products(w, x, sums);
  UNROLL for (int n = 0; n < Tokens; ++n) {
    UNROLL for (int s = 0; s < Stacks; ++s) {
      StackFloats total = totals[s * Stride + n];
      if constexpr (W::has_mins) total = fma(w[s].factors[1], stacked(x[n].minus_sums), total);
      totals[s * Stride + n] = add_scaled(total, sums[s][n], w[s].factors[0], stacked(x[n].scales));
    }
  }
}
