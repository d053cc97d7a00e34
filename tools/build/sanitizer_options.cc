// Built into every test and program of this repository, so that the processes
// which a test starts have the same sanitizer settings as the test.

// NOLINTBEGIN(bugprone-reserved-identifier): the sanitizers fix these names.

// A system Abseil is not instrumented, so TSan misses the reference counting
// that orders accesses to an error Status shared between threads.
extern "C" const char* __tsan_default_suppressions() {
  return "race:absl::*Status::Unref\n"
         "race:absl::*status_internal::Payload\n";
}

extern "C" const char* __tsan_default_options() {
  return "halt_on_error=1:atexit_sleep_ms=0:allocator_may_return_null=1";
}

// LeakSanitizer can crash on its own record of the thread-local blocks of a
// library that was loaded at run time, such as UCX. It finds those blocks
// without it. The other options cut the page faults and the unwinding, which
// otherwise take a third of the time of the tests that move large tensors.
extern "C" const char* __asan_default_options() {
  return "allocator_may_return_null=1:intercept_tls_get_addr=0:"
         "quarantine_size_mb=32:allocator_release_to_os_interval_ms=-1:malloc_"
         "context_size=16";
}

extern "C" const char* __ubsan_default_options() {
  return "print_stacktrace=1";
}

// NOLINTEND(bugprone-reserved-identifier)
