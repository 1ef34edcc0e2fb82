// Copy-on-write for read-only views of a file, on Windows. The system's own charges a whole view against the commit
// limit when it is mapped. Here a part is charged when it is first written, which most weights never are.
#ifdef _WIN32
#define NOMINMAX
#include <windows.h>

#include "interface.h"

// Python owns these.
struct View {
  char* start;
  int64_t size;
  View* next;
};

namespace {

constexpr int64_t kPart = 1 << 20;
constexpr ULONG_PTR kWriteFault = 1;

SRWLOCK lock = SRWLOCK_INIT;
View* views;

bool allow_writing(const View& view, int64_t offset) {
  const int64_t first = offset / kPart * kPart;
  DWORD before;
  return VirtualProtect(view.start + first, std::min(kPart, view.size - first), PAGE_WRITECOPY, &before);
}

LONG CALLBACK on_exception(EXCEPTION_POINTERS* exception) {
  const EXCEPTION_RECORD& record = *exception->ExceptionRecord;
  if (record.ExceptionCode != EXCEPTION_ACCESS_VIOLATION || record.ExceptionInformation[0] != kWriteFault) {
    return EXCEPTION_CONTINUE_SEARCH;
  }
  bool allowed = false;
  AcquireSRWLockShared(&lock);
  for (const View* view = views; view && !allowed; view = view->next) {
    const uint64_t offset = record.ExceptionInformation[1] - uintptr_t(view->start);
    allowed = offset < uint64_t(view->size) && allow_writing(*view, offset);
  }
  ReleaseSRWLockShared(&lock);
  return allowed ? EXCEPTION_CONTINUE_EXECUTION : EXCEPTION_CONTINUE_SEARCH;
}

}  // namespace

// Makes the view read-only, and returns whether a write to it will be allowed. The first part, which is the file's
// header, is the trial.
EXPORT int mllama_watch(View* view) {
  static void* handler;
  AcquireSRWLockExclusive(&lock);
  if (!handler) handler = AddVectoredExceptionHandler(true, on_exception);
  const bool works = handler && allow_writing(*view, 0);
  if (works) {
    DWORD before;
    VirtualProtect(view->start, view->size, PAGE_READONLY, &before);
    view->next = views, views = view;
  }
  ReleaseSRWLockExclusive(&lock);
  return works;
}

// For a view that is being watched, before it is unmapped.
EXPORT void mllama_unwatch(View* view) {
  AcquireSRWLockExclusive(&lock);
  View** link = &views;
  while (*link != view) link = &(*link)->next;
  *link = view->next;
  ReleaseSRWLockExclusive(&lock);
}

#endif
