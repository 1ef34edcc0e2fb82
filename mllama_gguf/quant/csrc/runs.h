// Where the rows of a matrix are read, and where their results go.

// A token's results, in `Runs` of that height.
struct Results {
  float* out;
  int64_t rows, height;

  // Prefetches those of `Stacks` stacks from `index` on, which lie too far from the last token's to be foreseen.
  template <int Stacks>
  INLINE void expect(int64_t index) const {
    UNROLL for (int run = 0; run < kStack; ++run) {
      prefetch<kSecondLevel>(out, (run * height + index) * sizeof *out, Stacks * sizeof *out);
    }
  }

  // Writes those of the four stacks from `index` on, of the runs from `run` on. total(i) is the i-th's.
  template <class Total>
  INLINE void write_sums(int run, int64_t index, Total total) const {
    typedef float Four __attribute__((vector_size(16)));
    StackBytes lanes[4];
    UNROLL for (int i = 0; i < 4; ++i) lanes[i] = StackBytes(total(i));
    transpose(lanes);
    Four fours[kStack][kLanes / 4];
    write(fours, (StackFloats(lanes[0]) + StackFloats(lanes[1])) + (StackFloats(lanes[2]) + StackFloats(lanes[3])));
    UNROLL for (int i = 0; i < kStack; ++i) {
      const Four sums = kLanes > 4 ? fours[i][0] + fours[i][kLanes / 4 - 1] : fours[i][0];
      const int64_t first = (run + i) * height + index, count = std::min(height - index, rows - first);
      if (count >= 4) {
        write(out + first, sums);
      } else {
        UNROLL for (int row = 0; row < 3; ++row) {
          if (row < count) out[first + row] = sums[row];
        }
      }
    }
  }
};

// The rows of a matrix in a block format, as a few runs of equal height, of which the last may be short. The rows that
// are multiplied together come one from each run, since memory delivers more to a thread that reads in several places.
//
// Every row can be read to the end of its last block. If it ends inside that block, the rest is the next row's, which
// meets activations of zero. The rows that would thus overrun the matrix are copies.
class Runs {
 public:
  const int64_t row_bytes, height;

  Runs(const Matmul& p, int block_bytes, int count)
      : row_bytes(p.length * block_bytes / kBlock),
        height(divide_up(p.rows, count)),
        p_(p),
        overrun_(round_up(row_bytes, block_bytes) - row_bytes),
        in_place_(overrun_ ? std::max<int64_t>(p.rows - divide_up(overrun_, row_bytes), 0) : p.rows),
        copies_((p.rows - in_place_) * row_bytes + block_bytes) {
    if (!copies_) return;
    uint8_t* end = std::copy(p.packed + in_place_ * row_bytes, p.packed + p.rows * row_bytes, +copies_);
    std::fill_n(end, overrun_, 0);
  }

  explicit operator bool() const { return copies_; }

  // The matrix's last row stands in for those beyond it.
  const uint8_t* row(int run, int64_t index) const {
    const int64_t row = std::min(run * height + index, p_.rows - 1);
    return row < in_place_ ? p_.packed + row * row_bytes : copies_ + (row - in_place_) * row_bytes;
  }

  Results results(int64_t token) const { return {p_.out + token * p_.rows, p_.rows, height}; }

 private:
  const Matmul& p_;
  const int64_t overrun_, in_place_;  // Bytes that are read past a row, and rows that are not copied.
  const Scratch<uint8_t> copies_;
};
