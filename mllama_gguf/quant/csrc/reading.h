// Only reads memory, as a GEMV does: with its loads, its prefetching and its sharing of work. No GEMV can be quicker.

// The bytes are cut into streams, and a thread reads the same part of each at once. Each has its own instructions, or
// the processor would take the distance between them for a stride, and fetch what is never read.
template <int Streams>
bool read_streams(const Reading& r) {
  constexpr int64_t kTurn = 128, kPart = 4096;
  constexpr int distance = Streams == 1 ? 4096 : kBandRows * kReadAhead / Streams;
  const int64_t length = r.count / Streams / kTurn * kTurn;
  return tasks_by_row(divide_up(length, kPart), kPart * Streams, r.threads).each([&](int64_t part) {
    StackBytes all = {};
    for (int64_t at = part * kPart, end = std::min(at + kPart, length); at < end; at += kTurn) {
      UNROLL for (int stream = 0; stream < Streams; ++stream) {
        const uint8_t* bytes = r.bytes + stream * length + at;
        read_ahead(bytes, kTurn, distance);
        UNROLL for (int i = 0; i < kTurn; i += sizeof all) all |= read<StackBytes>(bytes + i);
      }
    }
    [[maybe_unused]] volatile StackBytes used = all;
  });
}

inline bool only_read(const Reading& r) {
  return r.streams == 1 ? read_streams<1>(r) : r.streams == 2 ? read_streams<2>(r) : read_streams<4>(r);
}
