// Only reads memory, as a GEMV does: with its loads, its prefetching and its sharing of work. No GEMV can be quicker.

// The bytes are cut into `streams` runs, and a thread reads the same part of each at once.
inline bool only_read(const Reading& r) {
  constexpr int64_t kPart = 4096;
  const int64_t streams = r.streams, length = r.count / streams / 64 * 64;
  const int distance = std::min<int64_t>(4096, kBandRows * kReadAhead / streams);
  return tasks_by_row(divide_up(length, kPart), kPart * streams, r.threads).each([&](int64_t part) {
    StackBytes all = {};
    for (int64_t at = part * kPart, end = std::min(at + kPart, length); at < end; at += 64) {
      for (int64_t stream = 0; stream < streams; ++stream) {
        const uint8_t* line = r.bytes + stream * length + at;
        read_ahead(line, 64, distance);
        UNROLL for (size_t i = 0; i < 64; i += sizeof all) all |= read<StackBytes>(line + i);
      }
    }
    [[maybe_unused]] volatile StackBytes used = all;
  });
}
