// Threads and memory.

// Hands out the numbers under `count` in runs. Runs are long at first, which suits prefetching, and short at
// the end, so that a slow core holds up no other.
class Tasks {
 public:
  Tasks(int64_t count, int64_t shortest, int64_t threads)
      : count_(count), shortest_(shortest), threads_(std::clamp<int64_t>(count / shortest, 1, threads)) {}

  // Calls worker() on each thread. It drains the tasks and returns true, or returns false for lack of memory.
  template <class Worker>
  bool share(Worker worker) {
    if (threads_ == 1) return worker();
    struct Shared {
      Worker& worker;
      std::atomic<bool> failed{false};

      static void run(int64_t, int64_t, void* self) {
        if (!static_cast<Shared*>(self)->worker()) static_cast<Shared*>(self)->failed = true;
      }
    } shared{worker};
    return parallel_for(0, threads_, 1, Shared::run, &shared) == 0 && !shared.failed;
  }

  // Calls work(i) on this thread, until no number is left.
  template <class Work>
  void drain(Work work) {
    for (int64_t first, last; take(first, last);) {
      for (int64_t i = first; i < last; ++i) work(i);
    }
  }

  // Both at once, for work that needs no memory of its own.
  template <class Work>
  bool each(Work work) {
    return share([&] { return drain(work), true; });
  }

 private:
  bool take(int64_t& first, int64_t& last) {
    first = next_.load();
    do last = std::min(count_, first + std::max(shortest_, (count_ - first) / (2 * threads_)));
    while (first < count_ && !next_.compare_exchange_weak(first, last));
    return first < count_;
  }

  const int64_t count_, shortest_, threads_;
  std::atomic<int64_t> next_{0};
};

// Uninitialised memory that starts on a cache line. Null if there is none to be had.
template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t count) : bytes_(count * sizeof(T)), data_(allocate(bytes_)) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { deallocate(data_, bytes_); }
  operator T*() const { return static_cast<T*>(data_); }

 private:
  size_t bytes_;
  void* data_;
};

constexpr int kFirstLevel = 3, kSecondLevel = 2;

// Asks for `bytes` bytes from `ahead` after `at`. They need not exist.
template <int Cache = kFirstLevel>
INLINE void prefetch(const void* at, int64_t ahead, int bytes) {
  UNROLL for (int line = 0; line < bytes; line += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(at) + ahead + line), 0, Cache);
  }
}

// For a loop that reads `bytes` bytes a turn, straight from memory. The processor's own prefetcher stops at the end of
// each page, and the second-level cache can wait for more lines at once than the first.
INLINE void read_ahead(const void* at, int bytes, int distance = 4096) {
  prefetch<kSecondLevel>(at, distance, bytes);
  prefetch(at, 512, bytes);
}

inline Tasks tasks_by_row(int64_t rows, int64_t row_bytes, int64_t threads) {
  return Tasks(rows, divide_up(32 << 10, row_bytes), threads);
}

// Calls run(part) for even parts of the tokens, of at most `most` each and a multiple of `unit` but for the last.
// All of a part's activations are read for each few rows, so they must stay in the processor's cache.
template <class Run>
bool in_parts(const Matmul& p, int64_t most, int64_t unit, Run run) {
  const int64_t step = round_up(divide_up(p.tokens, divide_up(p.tokens, most)), unit);
  for (int64_t first = 0; first < p.tokens; first += step) {
    Matmul part = p;
    part.x += first * p.length, part.out += first * p.rows, part.tokens = std::min(step, p.tokens - first);
    if (!run(part)) return false;
  }
  return true;
}
